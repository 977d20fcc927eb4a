apiVersion: v1
kind: Service
metadata:
  name: bnserve
spec:
  # Headless: the name resolves to every ready replica, and gRPC chooses among them.
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: tcp-direct, port: 50052, targetPort: tcp-direct}
    - {name: metrics, port: 9464, targetPort: metrics}
