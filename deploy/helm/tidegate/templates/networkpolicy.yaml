{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # An empty `from` would let everyone in, so an empty list gives no rule.
  ingress:
    {{- with .Values.networkPolicy.from }}
    - from: {{ toJson . }}
      ports: [{port: 8080}, {port: 8081}, {port: 8083}, {port: 8080, protocol: UDP}]
    {{- end }}
    {{- with .Values.networkPolicy.adminFrom }}
    - from: {{ toJson . }}
      ports: [{port: 8082}]
    {{- end }}
{{- end }}
