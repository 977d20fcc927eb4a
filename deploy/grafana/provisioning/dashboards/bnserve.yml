apiVersion: 1
providers:
  - name: bnserve
    type: file
    options:
      path: /etc/grafana/dashboards
