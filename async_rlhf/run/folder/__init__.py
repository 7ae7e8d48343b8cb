"""A run's folder: what it holds (`RunFolder`), the right to write to it, and the weights that it stands for."""
