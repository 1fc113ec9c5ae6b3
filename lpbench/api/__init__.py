"""The public functions. Import them from `lpbench` itself."""
