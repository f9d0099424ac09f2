"""Lazy array algebra: elementwise steps, reductions and selections."""
