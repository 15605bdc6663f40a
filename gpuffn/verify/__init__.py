"""Kernels against known answers: what `gpuffn doctor` runs, and what a model runs first on a new adapter."""
