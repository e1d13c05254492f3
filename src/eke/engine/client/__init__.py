"""Talks to a running llama-server over HTTP."""
