"""What produces the figures in docs/performance.md. `make bench` runs it."""
