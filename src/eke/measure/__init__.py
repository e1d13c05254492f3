"""Timed requests to llama-server, and the statistics over them."""

from eke.measure.values import Measurement, Trial, Workload

__all__ = ["Measurement", "Trial", "Workload"]
