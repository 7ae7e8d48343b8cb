"""Batch sources: where the samples of a step come from."""
