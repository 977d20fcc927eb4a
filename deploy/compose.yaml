# docker compose -f deploy/compose.yaml up
#
# Nothing here asks for a password, so every port is published on loopback alone.
name: bnserve

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  bnserve:
    <<: *confined
    build: ..
    read_only: true
    environment:
      BNSERVE_INSECURE: "true"
      BNSERVE_DIRECT: 0.0.0.0:50052
    ports:
      - 127.0.0.1:50051:50051
      # Clients dial the server's own number for this port, so it must be published under that.
      - 127.0.0.1:50052:50052
      - 127.0.0.1:9464:9464
    volumes:
      - store:/data
      - kernels:/var/cache/bnserve
    # Longer than --drain-seconds.
    stop_grace_period: 30s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/bnserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  store:
  kernels:
  prometheus:
