"""Dask clusters: starting and reaching them, and running batches on their workers."""
