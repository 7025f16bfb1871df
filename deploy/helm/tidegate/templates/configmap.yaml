{{- if not .Values.policyConfigMap -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
data:
  policy.yaml: {{ ternary .Values.policy (toYaml .Values.policy) (kindIs "string" .Values.policy) | toJson }}
{{- end }}
