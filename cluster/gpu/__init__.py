"""The CuPy device. Without CuPy, only `discovery`, `choice` and `processor` may be imported."""
