"""Checks eke's kernels against an engine, and decides when to use them."""
