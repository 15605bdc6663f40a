"""ggml's blocks, field by field. Quant fields are words, since they are unpacked four quants at a time."""

import numpy as np

Q8_0 = np.dtype([("d", "<f2"), ("qs", "i1", 32)])
Q5_0 = np.dtype([("d", "<f2"), ("qh", "<u4"), ("qs", "<u4", 4)])
Q4_K = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qs", "<u4", 32)])
Q6_K = np.dtype([("ql", "<u4", 32), ("qh", "<u4", 16), ("scales", "i1", 16), ("d", "<f2")])
