"""The store of block low-rank factors (docs/format.md)."""
