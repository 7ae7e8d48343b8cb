"""Devices, the processes on them, and which role may use them. This is the only package that imports Ray."""
