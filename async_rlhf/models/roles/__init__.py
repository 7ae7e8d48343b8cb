"""The actor, critic, reference and reward model: plain blocking classes, one instance per rank."""
