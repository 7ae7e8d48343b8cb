"""LoRA adapters: training, stacking and merging them."""
