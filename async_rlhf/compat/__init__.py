"""What lets OpenRLHF's scripts and agents, and the reward files of OpenRLHF, TRL and verl, run unchanged."""
