apiVersion: v1
kind: Service
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  selector: {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc}
    - {name: admin, port: 8082, targetPort: admin, appProtocol: http}
