"""The two sides of the process boundary, and what crosses it."""
