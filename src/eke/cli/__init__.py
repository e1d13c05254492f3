"""Each command parses, calls and prints. Heavy imports wait until it runs."""
