"""Which roles get which devices, and the plan that says whether they fit."""
