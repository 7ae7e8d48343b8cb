"""Devices, the processes on them, and whose turn it is. This is the only package that imports Ray."""
