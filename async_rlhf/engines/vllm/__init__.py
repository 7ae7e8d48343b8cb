"""The vLLM engine, for vLLM 0.32 to 0.36. Only what runs in vLLM's workers imports vLLM at the top."""
