"""The kernels of LoRAs, and the gradients that train one."""

import numpy as np

from gpuffn.kernels.lora import Factors, record_lora
from gpuffn.kernels.lora_bank import Bank, record_bank_at_once, record_bank_in_halves
from gpuffn.kernels.lora_tiles import Tiles, Tiling
from gpuffn.kernels.lora_training import Projection
from gpuffn.kernels.matmul import Norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal


def low_rank(device: Device, with_norm: bool, with_bias: bool) -> Case:
    """Two projections of unequal ranks, and between them rows that have no LoRA."""
    x, weight, bias = normal(2, 1036), 1 + normal(1036) / 4, normal(2100)
    parts = [
        (normal(rank, 1036), normal(len(rows), rank), rows)
        for rank, rows in [(3, np.arange(40)), (9, np.arange(50, 2100))]
    ]
    expected = np.tile(bias * with_bias, (2, 1))
    for a, b, rows in parts:
        expected[:, rows] += (references.normed(x) * weight if with_norm else x) @ a.T @ b.T
    norm, shift = (
        Norm(tensor(weight, device=device), 1e-6) if with_norm else None,
        tensor(bias, device=device) if with_bias else None,
    )
    recorder = CommandRecorder(device)
    output = record_lora(recorder, tensor(x, device=device), Factors.joined(device, 2100, parts), norm, shift)
    return checked(recorder, [(output, expected)])


def bank(device: Device, with_norm: bool, with_bias: bool, at_once: bool, tile_tokens: int, aligned: bool) -> Case:
    """Three LoRAs of unequal ranks and projections, and tokens that have none. Some tiles are not full."""
    columns = 1036 if aligned else 1035
    rows = 2100
    places = [
        [(5, np.arange(0, rows, 2))],
        [],
        [(3, np.arange(40)), (9, np.arange(50, rows))],
        [(2, np.arange(7, 90))],
    ]
    slots = [[(normal(rank, columns), normal(len(own), rank), own) for rank, own in each] for each in places]
    token_slots = [2, 1, 3, 0, 2] if tile_tokens == 1 else [2] * 11 + [1] * 2 + [3] + [0] * 8
    x = normal(len(token_slots), columns)
    weight = 1 + normal(columns) / 4
    bias = normal(rows)
    inputs = references.normed(x) * weight if with_norm else x
    expected = np.tile(bias * with_bias, (len(x), 1))
    for token, slot in enumerate(token_slots):
        for a, b, own in slots[slot]:
            expected[token, own] += inputs[token] @ a.T @ b.T

    tiling = Tiling(len(x), tile_tokens, len(x))
    tiles = Tiles(tiling, tensor(tiling.words(token_slots), "u32", device=device))
    norm = Norm(tensor(weight, device=device), 1e-6) if with_norm else None
    shift = tensor(bias, device=device) if with_bias else None
    recorder = CommandRecorder(device)
    record = record_bank_at_once if at_once else record_bank_in_halves
    output = record(recorder, tensor(x, device=device), Bank.joined(device, rows, slots), tiles, norm, shift)
    return checked(recorder, [(output, expected)])


def projection(device: Device) -> Case:
    """Each gradient is added to an earlier one, which here is the tensor's own values."""
    x, a, b, slopes = normal(48, 96), normal(8, 96), normal(70, 8), normal(48, 70)
    input, grad_input, output, grad, *factors = (
        tensor(each, device=device) for each in (x, x, slopes, slopes, a, b, a, b)
    )
    own, recorder = Projection(factors[0], factors[1], 0.5), CommandRecorder(device)
    low = own.forward(recorder, input, output, "lora")
    own.input_gradient(
        recorder, own.backward(recorder, input, low, Strided.of(grad), factors[2], factors[3]), grad_input
    )
    pairs = [(factors[2], a + b.T @ slopes.T @ x / 2), (factors[3], b + slopes.T @ x @ a.T / 2)]
    return checked(recorder, [(output, x @ a.T @ b.T / 2), (grad_input, x + slopes @ b @ a / 2), *pairs])
