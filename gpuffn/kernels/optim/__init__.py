"""The optimizers' steps and gradient clipping, which take many tensors in a dispatch."""
