"""A live run: engines that serve a version from the disk, ratings as a batch source, and the gate between them."""
