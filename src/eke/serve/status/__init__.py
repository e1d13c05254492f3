"""The health check, the metrics and the status page."""
