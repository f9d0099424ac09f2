"""Delimited text, as `np.savetxt` writes it."""
