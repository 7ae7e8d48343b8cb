"""Saving a run so that it survives a crash, and checking what a resume must agree with."""
