"""Model files: finding them, and reading their settings and tensors."""
