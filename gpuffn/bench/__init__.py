"""Measuring and checking kernels on the adapter at hand. It needs nothing that the kernels do not."""
