"""`fused` on CPU: numba kernels over explicit vectors."""
