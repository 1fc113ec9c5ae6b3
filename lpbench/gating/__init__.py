"""Statistics, limits and verdicts: pure functions of run files."""
