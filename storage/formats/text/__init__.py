"""Delimited text. docs/files.md has the rules by which it is read."""
