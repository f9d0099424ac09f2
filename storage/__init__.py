"""Where matrices live: sources to read, the stored format, and the write path."""
