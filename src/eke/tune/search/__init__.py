"""Runs the Bayesian search, which reaches engines and the clock only through a `Bench`."""
