"""The host's time in a step, with the kernels stubbed."""
