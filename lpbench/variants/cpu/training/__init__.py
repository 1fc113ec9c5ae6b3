"""The passes of `fused` for training, on CPU."""
