"""gpuffn as a back end of `torch.compile`. PyTorch finds `backend.compile_graph` through an entry point."""
