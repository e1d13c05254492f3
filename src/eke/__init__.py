"""eke gets the most out of old and small hardware for local language models."""
