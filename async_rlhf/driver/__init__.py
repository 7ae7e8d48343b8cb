"""The parts that `Trainer` is made of. All run on the driver's event loop, except `host`, which runs in the workers."""
