"""How a model computes a micro-batch: packing, attention, the output head and precision."""
