"""Tiny random models that can see, each with transformers' model and processor as its oracle.

Each family's module has `VARIANTS`, `build(variant, folder)` and `write_mmproj(folder, path)`.
"""
