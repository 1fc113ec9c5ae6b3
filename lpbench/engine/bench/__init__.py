"""A suite set up on this machine: its sides, its schedule and its files."""
