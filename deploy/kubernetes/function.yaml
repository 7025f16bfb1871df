# A function that can take four requests at once, behind Tidegate as a sidecar. Twenty more wait their turn, for up to
# ten seconds, and the rest get 503 with Retry-After. The limit is each pod's own, so it needs no Redis.
#
# The function listens on loopback, so nothing gets round the sidecar. When the sidecar is down, the pod is not ready.
apiVersion: v1
kind: ConfigMap
metadata: {name: thumbnails-policy}
data:
  policy.yaml: |
    allow: {path: /health}
    limits:
      - {name: running, concurrency: 4, queue: 20, max_wait: 10s}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: thumbnails}
spec:
  selector: {matchLabels: {app: thumbnails}}
  template:
    metadata: {labels: {app: thumbnails}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: tidegate
          image: tidegate:0.1.0
          args: [serve, /etc/tidegate/policy.yaml, "--proxy=[::]:8000", "--upstream=http://127.0.0.1:3000",
                 --grpc=off, --spoe=off, --reports=off, --state=off, --threads=1, --max-memory=16MiB, --max-connections=1000]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 128Mi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: policy, mountPath: /etc/tidegate, readOnly: true}]
        - name: function
          image: thumbnails:1.0
          env: [{name: LISTEN, value: "127.0.0.1:3000"}]
          # It has to outlast the sidecar's queue.
          lifecycle: {preStop: {sleep: {seconds: 20}}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumes: [{name: policy, configMap: {name: thumbnails-policy}}]
---
apiVersion: v1
kind: Service
metadata: {name: thumbnails}
spec:
  selector: {app: thumbnails}
  ports: [{name: http, port: 80, targetPort: http}]
