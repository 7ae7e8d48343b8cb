"""Saving a run so that it survives a crash, resuming it, and guarding its folders."""
