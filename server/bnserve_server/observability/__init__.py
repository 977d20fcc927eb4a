"""What the server tells its operator: metrics, drift, logs and the HTTP port for probes."""
