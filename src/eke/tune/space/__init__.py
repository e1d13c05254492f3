"""Defines what a tuning run may change."""
