image:
  # Build it from the Dockerfile, and push it to a registry of yours.
  repository: tidegate
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs `redis`.
replicas: 1

redis:
  # A Secret that holds the URL, such as redis://:PASSWORD@redis:6379.
  secretName: ""
  secretKey: url
  # Default: tidegate:NAMESPACE:RELEASE, which keeps two releases on one Redis apart.
  prefix: ""

# The server's own policy. A change is in force once the kubelet has updated the file, with no restart.
policy:
  limits: []
# Instead of `policy`: a ConfigMap of yours with a policy.yaml, and any tables that it names.
policyConfigMap: ""

# RateLimitPolicy resources.
watch:
  enabled: true
  # Otherwise only the release's own. `policy.namespaces` says which traffic is whose.
  allNamespaces: false
  selector: ""

auth:
  # A Secret of yours with `token`, for callers, and `admin-token`, for the dashboard. By default the chart makes one.
  # Set this if you render with `helm template`, as Argo CD does, or each render has new tokens.
  secretName: ""
  # Ask callers for no token, and leave it to the NetworkPolicy.
  trustNetwork: false

tls:
  # A kubernetes.io/tls Secret. All three ports then serve TLS, and a renewed certificate needs no restart.
  secretName: ""

networkPolicy:
  enabled: true
  # Who may ask for decisions. Default: the pods of this namespace.
  from:
    - podSelector: {}
  # Who may reach the metrics, and with its token the dashboard.
  adminFrom:
    - namespaceSelector: {}

# Without Redis: a PersistentVolumeClaim that keeps the counters when the pod is replaced. The old pod then has to
# stop before the new one starts. With neither, a new pod starts every counter afresh.
stateClaim: ""

serviceMonitor:
  enabled: false
  labels: {}
  # With `tls`: how Prometheus verifies the certificate, such as {serverName: ..., ca: {secret: ...}}.
  tlsConfig: {}

threads: 2
# The cap on counters, and on connections to each port. By default both follow the memory limit below.
maxMemory: ""
maxConnections: 0
resources:
  requests: {cpu: 100m, memory: 512Mi}
  limits: {memory: 512Mi}

extraArgs: []
extraEnv: []
# For other files that flags name, such as the authority of --redis-ca.
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
