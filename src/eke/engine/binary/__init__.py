"""Finds or installs a llama.cpp build, and probes what it can do."""
