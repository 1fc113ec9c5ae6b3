"""`fused` on CUDA: a kernel that stores no logits for small k, and chunks of rows for the rest."""
