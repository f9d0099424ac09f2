"""Matrices in files that other programs wrote: one module for each format."""
