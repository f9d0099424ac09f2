"""What is computed: the lazy matrix, planners, kernels and the runner."""
