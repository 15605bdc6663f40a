"""Devices, memory, kernels and recordings. The only package that imports wgpu."""
