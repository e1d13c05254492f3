"""Predicts the memory that llama.cpp takes on each device."""
