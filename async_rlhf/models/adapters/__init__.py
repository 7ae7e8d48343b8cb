"""Trains, stacks and merges LoRA adapters."""
