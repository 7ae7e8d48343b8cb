"""Evaluation: by rewards for a policy that samples, and by the loss for one that learns from examples."""
