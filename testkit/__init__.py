"""What both the tests and the scripts need: tiny models, simulated workers and fake CUDA. It is not shipped."""
