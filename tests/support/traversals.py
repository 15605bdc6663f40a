"""Elementwise ops that between them reach their views in every way. Each works on tensors and on NumPy's arrays."""


def _add_into(target, other):
    target += other
    return target


# The shape and dtype of each of two inputs, and the op.
TRAVERSALS = {
    "ragged quads": ([(4099,), (4099,)], ["f32", "f32"], lambda x, y: _add_into(x[:4097], y[:4097])),
    "ragged halves": ([(4099,), (4099,)], ["f16", "f16"], lambda x, y: _add_into(x[:4097], y[:4097])),
    "reversed rows": ([(6, 8), (6, 1)], ["bf16", "bf16"], lambda x, y: x[::-1] * y),
    "words across rows": ([(67, 63), (63,)], ["f16", "f16"], lambda x, y: x + y),
    "unaligned halves": ([(9, 7), (9, 7)], ["f16", "f16"], lambda x, y: _add_into(x[:, 1:4], y[:, 2:5])),
    "aligned tiles": ([(72, 68), (68, 72)], ["f32", "f32"], lambda x, y: x.T + y),
    "ragged tiles": ([(3, 45, 37), (37, 45)], ["f16", "f32"], lambda x, y: x.transpose(0, 2, 1)[:, ::-1] * y),
    "tiles in a chain": ([(70, 72), (70, 70)], ["f32", "f32"], lambda x, y: _add_into(x[:, :70], y.T * y[::-1].T)),
    "a transposed output": ([(70, 67), (67, 70)], ["f16", "f16"], lambda x, y: _add_into(x.T, y)),
}
