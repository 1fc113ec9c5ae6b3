"""Adapters for other implementations, and the bare projection. Suites name them by module."""
