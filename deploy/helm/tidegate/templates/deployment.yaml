{{- if and (gt (int .Values.replicas) 1) (not .Values.redis.secretName) }}
{{- fail (printf "%d replicas without Redis would each enforce the whole of every limit, and so multiply it by %d. Set redis.secretName, or replicas=1." (int .Values.replicas) (int .Values.replicas)) }}
{{- end }}
{{- if and .Values.auth.trustNetwork (not .Values.networkPolicy.enabled) }}
{{- fail "auth.trustNetwork without a NetworkPolicy would let any pod spend anyone's quota. Set networkPolicy.enabled, or use the token." }}
{{- end }}
{{- $name := include "tidegate.name" . }}
{{- $tokens := .Values.auth.secretName | default $name }}
{{- $scheme := empty .Values.tls.secretName | ternary "HTTP" "HTTPS" }}
{{- $keepsState := and .Values.stateClaim (not .Values.redis.secretName) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  strategy:
    {{- if $keepsState }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  template:
    metadata:
      labels: {{- merge (include "tidegate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ .Values.watch.enabled }}
      # They would put TIDEGATE_* variables in the environment.
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and a last save.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tidegate
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - /etc/tidegate/policy.yaml
            - "--listen=[::]:8080"
            - "--grpc=[::]:8081"
            - "--spoe=[::]:8083"
            - "--admin=[::]:8082"
            - --threads={{ .Values.threads }}
            {{- with .Values.maxMemory }}
            - --max-memory={{ . }}
            {{- end }}
            {{- with .Values.maxConnections }}
            - --max-connections={{ int . }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/tidegate-tls/tls.crt
            - --tls-key=/etc/tidegate-tls/tls.key
            {{- end }}
            {{- if .Values.redis.secretName }}
            - --redis-prefix={{ .Values.redis.prefix | default (printf "tidegate:%s:%s" .Release.Namespace .Release.Name) }}
            {{- else }}
            - --state=/var/lib/tidegate/counters.state
            {{- end }}
            {{- if .Values.auth.trustNetwork }}
            - --trust-network
            {{- end }}
            {{- if .Values.watch.enabled }}
            - --kubernetes
            - {{ ternary "--all-namespaces" (printf "--namespace=%s" .Release.Namespace) .Values.watch.allNamespaces }}
            {{- with .Values.watch.selector }}
            - {{ printf "--selector=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote $tokens }}, key: admin-token}}
            {{- if not .Values.auth.trustNetwork }}
            - name: TIDEGATE_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote $tokens }}, key: token}}
            {{- end }}
            {{- if .Values.redis.secretName }}
            - name: TIDEGATE_REDIS
              valueFrom: {secretKeyRef: {name: {{ quote .Values.redis.secretName }}, key: {{ quote .Values.redis.secretKey }}}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
            - {name: admin, containerPort: 8082}
            - {name: spoe, containerPort: 8083}
            - {name: reports, containerPort: 8080, protocol: UDP}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          # A port that has all the connections it can take answers 503, and a restart would not help.
          livenessProbe:
            tcpSocket: {port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Callers go on coming until they hear that the pod is leaving.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/tidegate, readOnly: true}
            - {name: state, mountPath: /var/lib/tidegate}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/tidegate-tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: policy
          configMap: {name: {{ .Values.policyConfigMap | default $name | quote }}}
        - name: state
          {{- if $keepsState }}
          persistentVolumeClaim: {claimName: {{ quote .Values.stateClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tidegate.selector" . | nindent 14 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
