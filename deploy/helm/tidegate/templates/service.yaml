apiVersion: v1
kind: Service
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  selector: {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    {{- $tls := .Values.tls.secretName }}
    - {name: http, port: 8080, targetPort: http, appProtocol: {{ if $tls }}https{{ else }}http{{ end }}}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: {{ if $tls }}tls{{ else }}grpc{{ end }}}
    - {name: admin, port: 8082, targetPort: admin, appProtocol: {{ if $tls }}https{{ else }}http{{ end }}}
    - {name: spoe, port: 8083, targetPort: spoe, appProtocol: {{ if $tls }}tls{{ else }}tcp{{ end }}}
    - {name: reports, port: 8080, targetPort: reports, protocol: UDP}
