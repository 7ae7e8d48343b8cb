"""The vLLM engine, for vLLM 0.32 to 0.35. Only `transfer`, which runs in vLLM's workers, imports vLLM at the top."""
