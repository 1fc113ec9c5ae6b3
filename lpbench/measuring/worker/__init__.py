"""What runs in a worker. It must start with only torch and numpy installed."""
