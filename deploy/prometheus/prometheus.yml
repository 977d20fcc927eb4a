global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules and the dashboard select on this job name.
  - job_name: bnserve
    static_configs:
      - targets: ["bnserve:9464"]
