"""Timed requests to llama-server, and the statistics over them."""

from eke.measure.values import WORKLOADS, Measurement, Trial, Workload

__all__ = ["WORKLOADS", "Measurement", "Trial", "Workload"]
