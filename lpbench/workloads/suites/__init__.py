"""Suite files. Only the parent reads them, so this may use msgspec."""
