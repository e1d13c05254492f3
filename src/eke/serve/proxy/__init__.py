"""Carries each request to the engine, and its reply back."""
