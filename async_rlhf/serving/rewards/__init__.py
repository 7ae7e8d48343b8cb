"""A reward model as a server, in OpenRLHF's protocol."""
