"""Cholesky factorizations, dense and block low-rank. `linalg` solves with the factors."""
