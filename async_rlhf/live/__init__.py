"""Learning from ratings while serving: the journal, ratings as a batch source, the gate and the served versions."""
