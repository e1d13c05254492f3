"""Estimates the speed of a plan."""
