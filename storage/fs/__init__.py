"""Paths, folders and URLs, and retrying what fails on them."""
