"""What produces the figures in docs/. `make bench` runs the kernels' part."""
