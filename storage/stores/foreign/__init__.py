"""Zarr arrays that other programs wrote. An absent chunk is the fill value, as Zarr specifies.

The usual kinds are decoded on the calling thread, into its buffers (`direct`). Zarr's own reader
hands each chunk to an event loop and a thread pool and copies it twice more, which is slower and
several times harder on memory, so it gets only what is not recognised in full (`library`).
"""
