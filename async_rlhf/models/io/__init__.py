"""Reads models from their files, and writes them."""
