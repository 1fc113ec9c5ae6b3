"""`fused` on CUDA: Triton kernels, and a bounded-memory route for large k."""
