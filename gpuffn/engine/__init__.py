"""Language models: checkpoints, architectures, text and generation."""
