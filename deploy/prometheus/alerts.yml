# What to do about each alert is in docs/operations.md.
groups:
  - name: bnserve
    rules:
      - alert: BnserveDown
        expr: up{job="bnserve"} == 0 or absent(up{job="bnserve"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server cannot be scraped, or there is none.

      - alert: BnserveCallsFailing
        expr: |
          sum(rate(grpc_server_handled_total{job="bnserve", grpc_method!="Stream", grpc_code=~"Internal|Unavailable|ResourceExhausted"}[5m]))
            / sum(rate(grpc_server_handled_total{job="bnserve", grpc_method!="Stream"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail on the server's side."

      - alert: BnserveStoreDown
        expr: bnserve_store_up{job="bnserve"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database does not answer {{ $labels.instance }}.

      - alert: BnserveCommitsLost
        expr: increase(bnserve_store_lost_commits_total{job="bnserve"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The database has lost writes that {{ $labels.instance }} had acknowledged.

      - alert: BnserveStoreFailing
        expr: increase(bnserve_store_errors_total{job="bnserve"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The store of {{ $labels.instance }} has failed transactions.

      - alert: BnserveCommitsSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(bnserve_phase_seconds_bucket{job="bnserve", phase="commit"}[5m])))
            > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One write in a hundred waits over 250 ms for its commit.

      # Kept inputs fill the budget by design, so only what calls have reserved counts.
      - alert: BnserveMemoryTight
        expr: |
          bnserve_memory_used_bytes{job="bnserve", use="calls"}
            / ignoring (use) bnserve_memory_budget_bytes{job="bnserve"}
            > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls in flight take over 80% of the memory budget of {{ $labels.instance }}.

      - alert: BnserveInputsResent
        expr: |
          sum(rate(bnserve_resends_total{job="bnserve"}[5m]))
            / sum(rate(grpc_server_handled_total{job="bnserve", grpc_method=~"Forward|Backward"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Clients often have to send an input twice.

      # Mixed-precision training overflows now and then by design.
      - alert: BnserveUpdatesSkipped
        expr: |
          sum by (model) (rate(bnserve_skipped_updates_total{job="bnserve", reason=~"not_finite|overflow"}[5m]))
            > 0.1 * sum by (model) (rate(bnserve_updates_total{job="bnserve"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many batches of {{ $labels.model }} would have spoilt its statistics.

      - alert: BnserveSyncTimeouts
        expr: sum(increase(bnserve_sync_timeouts_total{job="bnserve"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Ranks of a sync group gave up waiting for the others.

      # The layer is not a label: two layers that took turns as the worst would restart the wait.
      - alert: BnserveDrift
        expr: max by (model) (bnserve_drift_score{job="bnserve"}) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The inputs of {{ $labels.model }} no longer match its running statistics
            {{- range printf `topk(1, bnserve_worst_layer_drift_score{job="bnserve", model=%q})` $labels.model | query }},
            most of all in layer {{ .Labels.layer }}{{ end }}.
