"""Sparse matrices as sources, which yield their entries a band of rows at a time."""
