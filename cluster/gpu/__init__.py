"""The CuPy device. Only `choice`, `discovery`, `processor` and `share` import without CuPy."""
