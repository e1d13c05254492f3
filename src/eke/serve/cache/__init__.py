"""Hands out the engine's slots, and decides when to save and restore them."""
