"""A model spread over several ranks."""
