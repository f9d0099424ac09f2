"""Rows compared with rows: whole matrices, neighbours and pairs; and pixels with pixels."""
