"""The CuPy device. Only `card` and `processor` may be imported where CuPy is not installed."""
