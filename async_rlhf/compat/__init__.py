"""What lets OpenRLHF's scripts, reward files and agents run unchanged."""
