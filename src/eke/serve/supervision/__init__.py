"""Keeps one engine running: restarts, the watchdog and crash records."""
