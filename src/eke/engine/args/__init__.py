"""Turns settings into llama-server's command line, and reads the extra arguments."""
