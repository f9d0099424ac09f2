"""Kernel matrices: their entries, the skeletons of their far blocks, and their products."""
