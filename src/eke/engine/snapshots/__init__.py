"""Saves the KV cache of a slot to disk, and restores it."""
