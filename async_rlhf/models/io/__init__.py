"""Reading models from their files, and writing them."""
