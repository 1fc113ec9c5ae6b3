"""Loading a revision's code, and telling what of it was loaded."""
