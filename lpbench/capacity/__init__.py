"""What fits, and which settings to use. Every answer is for the forward pass."""
