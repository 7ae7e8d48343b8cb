"""Advantages, losses and schedules: the maths of training, without models or devices."""
