"""HTTP servers: the policy behind OpenAI's API, and a reward model behind OpenRLHF's."""
