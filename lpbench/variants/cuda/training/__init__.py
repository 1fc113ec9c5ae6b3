"""The passes of `fused` for training, on CUDA and on any other device that is not the CPU."""
