"""A run around its loop: set-up, recovery, progress, evaluation and saving."""
