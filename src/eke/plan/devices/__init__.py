"""Describes the GPUs and the RAM that a plan may fill."""
