"""The driver's handles on what runs in the workers: the model roles and the engine pool."""
