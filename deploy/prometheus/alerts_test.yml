# promtool test rules deploy/prometheus/alerts_test.yml
#
# Samples are a minute apart. Each alert is checked just short of its condition, and just past it.
rule_files: [alerts.yml]

tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="bnserve", instance="a"}', values: 1 0 1 0 0 0}
    alert_rule_test:
      - {alertname: BnserveDown, eval_time: 4m}
      - alertname: BnserveDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: bnserve, instance: a}
            exp_annotations: &down {summary: "A server cannot be scraped, or there is none."}

  - name: having no target at all is an outage
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x5}
    alert_rule_test:
      - alertname: BnserveDown
        eval_time: 3m
        exp_alerts:
          - {exp_labels: {severity: critical, job: bnserve}, exp_annotations: *down}

  - name: callers' mistakes and drained streams are not failures
    interval: 1m
    input_series:
      - series: grpc_server_handled_total{job="bnserve", grpc_method="Forward", grpc_code="OK"}
        values: 0+60x40
      - series: grpc_server_handled_total{job="bnserve", grpc_method="Forward", grpc_code="NotFound"}
        values: 0+38x40
      - series: grpc_server_handled_total{job="bnserve", grpc_method="Stream", grpc_code="Unavailable"}
        values: 0+50x40
      - series: grpc_server_handled_total{job="bnserve", grpc_method="Forward", grpc_code="Unavailable"}
        values: 0x20 2+2x19
    alert_rule_test:
      - {alertname: BnserveCallsFailing, eval_time: 20m}
      - alertname: BnserveCallsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 2% of calls fail on the server's side.}

  - name: a quick failover is not an outage of the database
    interval: 1m
    input_series:
      - {series: 'bnserve_store_up{job="bnserve", instance="a"}', values: 1 0 1 0 0 1}
    alert_rule_test:
      - {alertname: BnserveStoreDown, eval_time: 3m}
      - alertname: BnserveStoreDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: bnserve, instance: a}
            exp_annotations: {summary: The database does not answer a.}
      - {alertname: BnserveStoreDown, eval_time: 5m}

  - name: lost commits are reported for an hour
    interval: 1m
    input_series:
      - {series: 'bnserve_store_lost_commits_total{job="bnserve", instance="a"}', values: 0x5 9x70}
    alert_rule_test:
      - {alertname: BnserveCommitsLost, eval_time: 5m}
      - alertname: BnserveCommitsLost
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, job: bnserve, instance: a}
            exp_annotations: {summary: The database has lost writes that a had acknowledged.}
      - {alertname: BnserveCommitsLost, eval_time: 67m}

  - name: one failed transaction is enough, and passes
    interval: 1m
    input_series:
      - {series: 'bnserve_store_errors_total{job="bnserve", instance="a"}', values: 0x5 1x10}
    alert_rule_test:
      - {alertname: BnserveStoreFailing, eval_time: 5m}
      - alertname: BnserveStoreFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: bnserve, instance: a}
            exp_annotations: {summary: The store of a has failed transactions.}
      - {alertname: BnserveStoreFailing, eval_time: 12m}

  - name: slow commits rise from 0.5% to 5%
    interval: 1m
    input_series:
      - series: bnserve_phase_seconds_bucket{job="bnserve", phase="commit", le="0.25"}
        values: 0+995x20 20850+950x19
      - series: bnserve_phase_seconds_bucket{job="bnserve", phase="commit", le="0.5"}
        values: 0+1000x40
      - series: bnserve_phase_seconds_bucket{job="bnserve", phase="commit", le="+Inf"}
        values: 0+1000x40
    alert_rule_test:
      - {alertname: BnserveCommitsSlow, eval_time: 20m}
      - alertname: BnserveCommitsSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: One write in a hundred waits over 250 ms for its commit.}

  - name: only memory that cannot be given up counts
    interval: 1m
    input_series:
      - {series: 'bnserve_memory_budget_bytes{job="bnserve", instance="a"}', values: 100x20}
      - series: bnserve_memory_used_bytes{job="bnserve", instance="a", use="held"}
        values: 90x10 10x9
      - series: bnserve_memory_used_bytes{job="bnserve", instance="a", use="calls"}
        values: 10x10 90x9
    alert_rule_test:
      - {alertname: BnserveMemoryTight, eval_time: 15m}
      - alertname: BnserveMemoryTight
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: bnserve, instance: a}
            exp_annotations: {summary: Calls in flight take over 80% of the memory budget of a.}

  - name: resends rise from 4% to 10%
    interval: 1m
    input_series:
      - {series: 'grpc_server_handled_total{job="bnserve", grpc_method="Backward"}', values: 0+100x40}
      - {series: 'bnserve_resends_total{job="bnserve"}', values: 0+4x20 90+10x19}
    alert_rule_test:
      - {alertname: BnserveInputsResent, eval_time: 20m}
      - alertname: BnserveInputsResent
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Clients often have to send an input twice.}

  - name: a diverged model is named, but not a frozen or mixed-precision one
    interval: 1m
    input_series:
      - {series: 'bnserve_updates_total{job="bnserve", model="diverged"}', values: 0x20}
      - series: bnserve_skipped_updates_total{job="bnserve", model="diverged", reason="not_finite"}
        values: 0+100x20
      - {series: 'bnserve_updates_total{job="bnserve", model="mixed"}', values: 0+100x20}
      - series: bnserve_skipped_updates_total{job="bnserve", model="mixed", reason="not_finite"}
        values: 0+5x20
      - {series: 'bnserve_updates_total{job="bnserve", model="frozen"}', values: 0x20}
      - series: bnserve_skipped_updates_total{job="bnserve", model="frozen", reason="frozen"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: BnserveUpdatesSkipped, eval_time: 10m}
      - alertname: BnserveUpdatesSkipped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: diverged}
            exp_annotations: {summary: Many batches of diverged would have spoilt its statistics.}

  - name: one sync timeout is enough
    interval: 1m
    input_series:
      - {series: 'bnserve_sync_timeouts_total{job="bnserve"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: BnserveSyncTimeouts, eval_time: 5m}
      - alertname: BnserveSyncTimeouts
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Ranks of a sync group gave up waiting for the others.}

  - name: lasting drift is one alert for all replicas, and a spike is none
    interval: 1m
    input_series:
      - {series: 'bnserve_drift_score{job="bnserve", instance="a", model="moved"}', values: 0.6x20}
      - {series: 'bnserve_drift_score{job="bnserve", instance="b", model="moved"}', values: 0.7x20}
      - {series: 'bnserve_drift_score{job="bnserve", instance="a", model="near"}', values: 0.4x20}
      - {series: 'bnserve_drift_score{job="bnserve", instance="a", model="spike"}', values: 9x9 0x10}
      - {series: 'bnserve_worst_layer_drift_score{job="bnserve", instance="a", model="moved", layer="bn1"}', values: 0.6x20}
      - {series: 'bnserve_worst_layer_drift_score{job="bnserve", instance="b", model="moved", layer="bn2"}', values: 0.7x20}
    alert_rule_test:
      - {alertname: BnserveDrift, eval_time: 14m}
      - alertname: BnserveDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: moved}
            exp_annotations: {summary: "The inputs of moved no longer match its running statistics, most of all in layer bn2."}
