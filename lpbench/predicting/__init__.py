"""Tensor lifetimes and operators' scratch rules."""
