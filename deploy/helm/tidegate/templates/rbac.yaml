{{- $name := include "tidegate.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
{{- if .Values.watch.enabled }}
{{- $kind := ternary "ClusterRole" "Role" .Values.watch.allNamespaces }}
{{- $metadata := include "tidegate.metadata" . | fromYaml }}
{{- if .Values.watch.allNamespaces }}
{{- $metadata = set (unset $metadata "namespace") "name" (printf "%s:%s" $name .Release.Namespace) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [tidegate.dev], resources: [ratelimitpolicies], verbs: [list, watch]}
  - {apiGroups: [tidegate.dev], resources: [ratelimitpolicies/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- if .Values.watch.allNamespaces }}
---
# Whoever may edit a namespace may apply its policies. It is bound to nobody by itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:edit" $metadata.name | quote }}
  labels:
    {{- include "tidegate.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [tidegate.dev], resources: [ratelimitpolicies], verbs: [get, list, watch, create, update, patch, delete]}
{{- end }}
{{- end }}
