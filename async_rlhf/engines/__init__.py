"""Generation: the transformers engine, the vLLM engine, and what the two have in common."""
