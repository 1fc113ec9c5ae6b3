"""What fits, and which settings to use."""
