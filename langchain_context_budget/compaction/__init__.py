"""What to do about a request that is too large. Nothing here performs I/O itself."""
