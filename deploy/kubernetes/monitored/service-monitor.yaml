apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: bnserve
  labels: {app.kubernetes.io/name: bnserve}
spec:
  # Makes job="bnserve", which the rules and the dashboard select on, whatever the Service is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: bnserve}
  endpoints:
    - {port: metrics, interval: 15s}
