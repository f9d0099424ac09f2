"""Computing with block low-rank factors, without forming the matrix."""
