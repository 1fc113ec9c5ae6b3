"""Git, and the cached copies of its revisions."""
