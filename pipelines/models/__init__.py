"""Networks as block low-rank factors. Only `adapter` imports PyTorch, so workers need none."""
