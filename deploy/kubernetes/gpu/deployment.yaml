apiVersion: apps/v1
kind: Deployment
metadata:
  name: bnserve
spec:
  # A cluster rarely has a spare GPU to surge onto.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: bnserve
          env:
            # `auto` would carry on without a GPU that does not work.
            - {name: BNSERVE_DEVICE, value: cuda}
          resources:
            limits: {nvidia.com/gpu: 1}
