"""Writing a checkpoint as a GGUF that llama.cpp reads too."""
