{{- if not .Values.auth.secretName }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "tidegate.name" .)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
data:
  {{- range list "token" "admin-token" }}
  {{ . }}: {{ get $old . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
