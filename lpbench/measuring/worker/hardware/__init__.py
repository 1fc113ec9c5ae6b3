"""The machine and its cards."""
