"""Elementwise ops that between them reach their views in every way. Each works on tensors and on NumPy's arrays."""

import gpuffn as gf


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


def run_every_traversal(device):
    """For the compilers that only check them, with a chain of halves and its gradient."""
    for shapes, dtypes, op in TRAVERSALS.values():
        with gf.CommandRecorder(device):
            op(*(gf.zeros(shape, dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)))
    x = gf.zeros(8, "f16", device=device)
    with gf.CommandRecorder(device):
        gf.value_and_grad(lambda: (0.5 * x * (1 + gf.tanh(0.8 * (x + 0.04 * x**3)))).sum(), [x])
