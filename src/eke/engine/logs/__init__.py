"""Reads llama.cpp's logs."""
