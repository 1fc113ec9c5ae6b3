"""The static site. It loads nothing from elsewhere."""
