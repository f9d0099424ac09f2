"""Decompositions and solvers, each one job on the driver."""
