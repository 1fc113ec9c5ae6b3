"""The routes that store a chunk of rows' logits: for large k, and where Triton cannot run."""
