"""The HTTP client of a running llama-server."""
