"""Child processes. For those that run users' files, `parent` is the driver's side, and `child` the other."""
