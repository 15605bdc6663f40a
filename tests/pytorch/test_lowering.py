"""Each row of the table gives PyTorch's values. A case has many ops, since compiling one graph takes a while."""

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.support.compiling import assert_compiles


def floats(x, y):
    unary = (
        "abs asinh atan ceil cos cosh erf exp exp2 expm1 floor neg reciprocal relu round sigmoid sign sin tanh trunc"
    )
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(function(x) for function in (f.gelu, f.silu, f.elu, f.mish, f.softplus, f.hardswish, f.leaky_relu, f.relu6)),
        *(function(x, y) for function in (torch.fmod, torch.remainder, torch.atan2, torch.maximum, torch.hypot)),
        torch.erf(x / 100),
        (x * x).rsqrt().log() + 2**x - torch.add(1 - x, y, alpha=3),
        x.clamp(y, y - 1) + x.clamp(max=0.5) + x.div(y, rounding_mode="trunc"),
        (x / 0).nan_to_num(posinf=7.0, neginf=-7.0),
        x.masked_fill(y > 0, -torch.inf).tril(1),
        x.masked_fill(y > 0, torch.nan).sign(),
    ]


def integers(x, y):
    i, j = (x * 40).long(), (y * 3).int() | 1
    return [
        i // j, i % j, torch.fmod(i, j), i.div(j, rounding_mode="trunc"), i / j, i * 0.5, i**2, (i << 2) >> 1, ~i ^ j,
        (i > j) + (i < 3), (i > j) * 2, ~(i == 3) & (x > y), torch.logical_or(i, y), torch.where(x > 0, i, y), i < 2.5,
        (i * 9).to(torch.uint8) + 200, i.to(torch.int8), (i > 0).sum(1), i.cumsum(1), i.bool().any(0), (i > -99).all(),
        f.one_hot(i.abs() % 5, 5), torch.arange(2, 11, 3) * torch.full((1,), 2**24 + 1), torch.arange(0.5, 2, 0.5),
    ]  # fmt: skip


def shapes(x, y):
    z = x.clone()
    z[1:, ::2] += y[::2]
    z[0, 1] = 5
    z[z > 1] = 0
    return [
        z, x.T, x[None].expand(2, -1, -1), x[:, None].squeeze(), *x.split(3, 1), *x.unbind(), x.roll(2, 1), x.flip(0, 1),
        torch.cat([torch.tensor([]), x, x.long()], 1), torch.stack([y, y], -1), x.repeat(2, 1, 2), x.repeat_interleave(2, 0),
        f.pad(x, (2, -3, -1, 1), value=4), f.pad(x[None], (2, 3), "reflect"), f.pad(x[None], (1, 1), "replicate"),
        x.unfold(1, 3, 2) * 1, (x * 2).T.as_strided((2, 3), (5, 2), 1) + 1, torch.eye(3), x[:0] * 2,
        torch.einsum("ij,kj,j->ik", x, x, y), x @ y, torch.linspace(0, 1, 5), x.new_ones(2, 2), x.half(),
        x.diagonal() + 1, x.T.contiguous().diagonal(-2) + 1, x[1:].diagonal(3, 1, 0) + 1,
        x.T.contiguous().as_strided((2, 3), (5, 2), 1) + 1, x.expand(2, 3, 7).diagonal(1, 2, 0) + 1,
    ]  # fmt: skip


def indices(x, y):
    i = (y.abs() * 10).long() % 3
    both = torch.stack([i, 2 - i])
    return [
        x[i], x[:, i - 3], x[i, i + 2], x.index_select(1, i), x.gather(1, both[:, :4]), f.embedding(both, x),
        x.scatter(0, i[None], 9.0), x.scatter(0, i[None], y[None]), x.scatter_add(0, both, x), x.index_add(0, i, x[i]),
        x.index_put((i[:1], i[1:2]), y[0]), torch.bucketize(x, y.sort().values), torch.searchsorted(y, x, sorter=y.argsort()),
    ]  # fmt: skip


def reductions(x, y):
    return [
        x.sum(), x.mean(0, keepdim=True), x.amax((0, 1)), *x.max(1), *x.min(0), x.argmax(), x.prod(1), x.var(1), x.std(),
        *torch.var_mean(x, 0, correction=0), x.cumprod(1), x.softmax(0), x.log_softmax(1), x.logsumexp(1), x.norm(dim=1),
        *x.topk(2, 0), *x.topk(3, largest=False), *x.sort(descending=True), x.argsort(dim=0, stable=True), f.normalize(x),
        f.layer_norm(x, x.shape), f.rms_norm(x, (7,), y), f.cross_entropy(x, x.argmin(1)), y[0].sum(0),
        y[0].softmax(0), (x > 0).any(dim=()), (x > 0).all(dim=(0, 1)),
    ]  # fmt: skip


@pytest.mark.parametrize("function", [floats, integers, shapes, indices, reductions])
def test_ops(function):
    assert_compiles(function, torch.randn(3, 7) * 2, torch.randn(7))


def test_images():
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2),
            nn.ConvTranspose2d(4, 6, 3, (2, 1), (1, 3), (1, 0), 2, dilation=2),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(2, padding=1, count_include_pad=False),
            nn.AdaptiveAvgPool2d((4, 3)),
            nn.AdaptiveAvgPool2d(1),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm2d(4),
            nn.BatchNorm2d(4),
            nn.PixelShuffle(2),
            *(nn.Upsample(scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            nn.Sequential(
                nn.Flatten(2), nn.Conv1d(4, 3, 5, dilation=2), nn.MaxPool1d(2), nn.ConvTranspose1d(3, 2, 4, 2)
            ),
        ]
    ).eval()
    assert_compiles(lambda x: [layer(x) for layer in layers], torch.randn(2, 4, 9, 11))


def test_uneven_pooling_keeps_an_infinity_in_its_windows():
    x = torch.randn(2, 3, 7, 11)
    x[0, 1, 2, 3] = -torch.inf
    assert_compiles(lambda x: [f.adaptive_avg_pool2d(x, (3, 4)), f.adaptive_max_pool2d(x, (9, 3))], x)


def test_attention():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    first = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True, norm_first=True).eval()
    heads = nn.MultiheadAttention(16, 2).eval()
    own = nn.MultiheadAttention(16, 2, batch_first=True).eval()

    def attend(q, k, mask):
        x, padding = q[0], torch.arange(5) >= torch.tensor([[5], [2], [3], [4]])
        return [
            first(x, torch.ones(5, 5).triu(1) > 0, padding),
            own(x, x, x, padding),
            f.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
            f.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.3).transpose(1, 2).flatten(2),
            f.scaled_dot_product_attention(q[:, :2], k, k, mask),
            layer(q[0]),
            heads(q[0], q[1], q[1]),
        ]

    assert_compiles(attend, torch.randn(2, 4, 5, 16), torch.randn(2, 2, 9, 16), torch.rand(5, 9) > 0.3)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_stay_whole(captured):
    layers = [
        nn.LSTM(3, 8, 2, batch_first=True, bidirectional=True),
        nn.GRU(3, 5, bias=False),
        nn.RNN(3, 4, nonlinearity="relu"),
        nn.LSTM(3, 8, proj_size=2),
    ]
    cell = nn.GRUCell(3, 4)
    assert_compiles(lambda x: [*(layer(x) for layer in layers), cell(x[0])], torch.randn(2, 6, 3))
    assert any("lstm" in label or "rnn" in label for label in captured[0])
