"""Starts, logs and stops one child process."""
