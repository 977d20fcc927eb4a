apiVersion: v1
kind: Service
metadata:
  name: bnserve
spec:
  # Headless: the name resolves to every ready replica, and gRPC chooses among them.
  clusterIP: None
  ports:
    # A mesh such as Istio takes a port named grpc for plaintext HTTP/2.
    - {name: tls-grpc, appProtocol: tls, port: 50051, targetPort: tls-grpc}
    - {name: tcp-direct, port: 50052, targetPort: tcp-direct}
    - {name: metrics, port: 9464, targetPort: metrics}
