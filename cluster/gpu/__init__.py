"""The CuPy device. Only `choice`, `card`, `processor` and `share` import without CuPy."""
