"""What the server tells its operator: metrics, drift, logs, traces and the HTTP port for probes."""
