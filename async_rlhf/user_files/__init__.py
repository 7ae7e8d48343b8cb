"""The programs of the child processes that run users' reward and agent files. The driver starts them by name."""
