"""Expressions, their plans, and the job that runs them. It imports no feature."""
