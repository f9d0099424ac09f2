"""The CuPy device. Without CuPy, only `card`, `choice` and `processor` may be imported."""
