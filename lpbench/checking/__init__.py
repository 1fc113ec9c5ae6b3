"""The oracle, the tie-aware comparison and the edge cases."""
