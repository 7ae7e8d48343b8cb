"""Where an engine pool's weights come from: an actor, a version on disk, or the model's own files."""
