"""Calls that reach each of a GPU's kernels for reducing, scanning and sorting, for the suites that only compile them."""

import gpuffn as gf


def record_long_axes(device):
    x = gf.zeros((2, 1 << 19), device=device)
    rows = gf.zeros((9, 68), device=device)
    weight = gf.zeros(68, device=device)
    gf.sort(x)
    gf.sort(x[:, :5000])
    gf.topk(x, 50)
    gf.argmax(x)
    gf.cumsum(x)
    gf.std(x)
    gf.value_and_grad(lambda: gf.cross_entropy(x, [0, 1]), [x])
    gf.conv2d(gf.zeros((2, 3, 9, 9), device=device), gf.zeros((3, 1, 3, 3), device=device), groups=3)
    gf.value_and_grad(
        lambda: gf.take(gf.softmax(gf.layer_norm(rows, weight, weight), 0), [1, 1], axis=1).max(), [rows, weight]
    )
