"""RLHF on Ray, driven by a coroutine."""
