"""ggml's blocks, field by field. Quant fields are words, since they are unpacked four quants at a time."""

import numpy as np

Q8_0 = np.dtype([("d", "<f2"), ("qs", "i1", 32)])
Q5_0 = np.dtype([("d", "<f2"), ("qh", "<u4"), ("qs", "<u4", 4)])
Q4_K = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qs", "<u4", 32)])
Q6_K = np.dtype([("ql", "<u4", 32), ("qh", "<u4", 16), ("scales", "i1", 16), ("d", "<f2")])
Q4_0 = np.dtype([("d", "<f2"), ("qs", "<u4", 4)])
Q4_1 = np.dtype([("d", "<f2"), ("m", "<f2"), ("qs", "<u4", 4)])
Q5_1 = np.dtype([("d", "<f2"), ("m", "<f2"), ("qh", "<u4"), ("qs", "<u4", 4)])
Q2_K = np.dtype([("scales", "u1", 16), ("qs", "<u4", 16), ("d", "<f2"), ("dmin", "<f2")])
Q3_K = np.dtype([("qh", "<u4", 8), ("qs", "<u4", 16), ("scales", "u1", 12), ("d", "<f2")])
Q5_K = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qh", "<u4", 8), ("qs", "<u4", 32)])
IQ4_NL = Q4_0
IQ4_XS = np.dtype([("d", "<f2"), ("scales_high", "<u2"), ("scales_low", "<u4"), ("qs", "<u4", 32)])
MXFP4 = np.dtype([("e", "u1"), ("qs", "<u4", 4)])
IQ1_S = np.dtype([("d", "<f2"), ("qs", "u1", 32), ("qh", "<u2", 8)])
IQ1_M = np.dtype([("qs", "u1", 32), ("qh", "u1", 16), ("scales", "<u2", 4)])
IQ2_XXS = np.dtype([("d", "<f2"), ("runs", "<u4", (8, 2))])
IQ2_XS = np.dtype([("d", "<f2"), ("qs", "<u2", 32), ("scales", "u1", 8)])
IQ2_S = np.dtype([("d", "<f2"), ("qs", "u1", 32), ("signs", "u1", 32), ("qh", "u1", 8), ("scales", "u1", 8)])
IQ3_XXS = np.dtype([("d", "<f2"), ("qs", "u1", 64), ("signs", "<u4", 8)])
IQ3_S = np.dtype([("d", "<f2"), ("qs", "u1", 64), ("qh", "u1", 8), ("signs", "u1", 32), ("scales", "u1", 4)])
