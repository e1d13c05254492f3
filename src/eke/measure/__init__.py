"""Times requests to llama-server, and computes statistics over them."""

from eke.measure.values import WORKLOADS, Measurement, Trial, Workload

__all__ = ["WORKLOADS", "Measurement", "Trial", "Workload"]
