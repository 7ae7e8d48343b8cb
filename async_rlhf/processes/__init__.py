"""Child processes: `parent` starts one and talks to it, `child` runs inside it, and `ending` kills for certain."""
