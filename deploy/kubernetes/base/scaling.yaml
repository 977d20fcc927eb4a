apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bnserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bnserve}
  minReplicas: 3
  # Each takes two of PostgreSQL's connections.
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # Clients take a minute or more to move to a new replica.
    scaleUp: {stabilizationWindowSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bnserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: bnserve}
