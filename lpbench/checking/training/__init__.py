"""Checks of logprobs, entropy and gradients. docs/checking.md derives the bounds."""
