"""Chooses where layers and experts go, and what to change when they do not fit."""
