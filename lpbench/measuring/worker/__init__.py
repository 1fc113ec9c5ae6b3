"""What runs in a worker. It may import torch and numpy, and no other package."""
