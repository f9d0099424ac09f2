"""Zarr stores: tilerank's own formats, and other programs' arrays."""
