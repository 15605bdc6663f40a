"""The matrix products of Llama 8B in Q4_K_M, which keeps the head, and down and V of half its layers, in Q6_K.

Two are also here in bf16.
"""

import math
from typing import NamedTuple

from gpuffn.formats.table import get_format
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import zeros
from gpuffn.runtime.weight import WeightBuffer


class Product(NamedTuple):
    columns: int
    weights: list[tuple[str, int]]
    """The dtype and the rows of each."""
    normed: bool
    """The others add a residual."""
    gated: bool = False


PRODUCTS = {
    "qkv_q4k": Product(4096, [("q4_k", 4096), ("q4_k", 1024), ("q4_k", 1024)], True),
    "qkv_q6k": Product(4096, [("q4_k", 4096), ("q4_k", 1024), ("q6_k", 1024)], True),
    "out_q4k": Product(4096, [("q4_k", 4096)], False),
    "ffn_q4k": Product(4096, [("q4_k", 14336)] * 2, True, gated=True),
    "down_q4k": Product(14336, [("q4_k", 4096)], False),
    "down_q6k": Product(14336, [("q6_k", 4096)], False),
    "ffn_bf16": Product(4096, [("bf16", 14336)] * 2, True, gated=True),
    "down_bf16": Product(14336, [("bf16", 4096)], False),
    "head_q6k": Product(4096, [("q6_k", 128_256)], True),
}
QUANTIZED = [name for name in PRODUCTS if "bf16" not in name]


def record(device, name, batch, stage=Stage.ANY, **options):
    """A recorder with the product, whose own dispatches have the label `name`. The weights are never filled."""
    product, recorder = PRODUCTS[name], CommandRecorder(device)
    weights = [WeightBuffer(device, get_format(dtype), (rows, product.columns)) for dtype, rows in product.weights]
    width = sum(weight.shape[0] for weight in weights) // (2 if product.gated else 1)
    norm = Norm(zeros(product.columns, device=device), 1e-5) if product.normed else None
    residual = None if product.normed else zeros((batch, width), device=device)
    epilogue = Epilogue(activation="silu", gated=True) if product.gated else Epilogue(residual=residual)
    input, output = zeros((batch, product.columns), device=device), zeros((batch, width), device=device)
    decide_on_matrix_units(device)
    options |= {"label": name, "norm": norm, "epilogue": epilogue}
    in_stage(stage, lambda: record_matmul(recorder, input, weights, output, **options))
    return recorder


def dispatches(recorder):
    return [command for command in recorder.commands if hasattr(command, "pipeline")]


def workgroups(command):
    return math.prod(command.grid)
