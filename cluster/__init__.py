"""Where work runs: devices, executors, memory budgets and progress."""
