"""Every kernel and schedule against NumPy, at small and ragged sizes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuffn.bench import layers, products, tensor_ops
from gpuffn.bench.models import SHAPES, RandomLlama
from gpuffn.engine.step_inputs import padded
from gpuffn.errors import Error
from gpuffn.formats.table import FORMATS
from gpuffn.io.pooling import MODES
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.schedules import default_recipe, make_schedule
from gpuffn.kernels.stages import STEP_TOKENS, Stage
from gpuffn.llm.plan import BasePlan, Plan
from gpuffn.ops.explicit import record_linear
from gpuffn.runtime.capabilities import Assuming
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.weight import LEAST_DEVICE_BYTES, repacks_on_device, weight_from_blocks
from gpuffn.verify import families, lora, norms, steps
from gpuffn.verify.case import Case, checked
from gpuffn.verify.experts import ExpertsUse
from gpuffn.verify.indexing import EmbeddingUse
from gpuffn.verify.products import MatmulUse, tolerance_of
from gpuffn.verify.proof import as_a_check
from gpuffn.verify.use import Use
from gpuffn.verify.uses import AttentionUse, LogitsUse, PoolingUse, RepackUse


class Finding(NamedTuple):
    name: str
    error: float | None
    failure: str | None


def _fused_ffn(device: Device, variant: str, batch: int) -> Case:
    problem = Problem(batch, 67, 576, ("q4_k", "q4_k"), True)
    schedule = make_schedule(device, problem, default_recipe(device, problem, variant))
    return products.Product(device, "q4_k", 576, 67, rotate=False).case(
        batch, products.fused(schedule), tolerance_of(schedule)
    )


def _subnormal_scale(device: Device) -> Case:
    """WGSL lets a driver flush these, and real files are full of them."""
    weight = weight_from_blocks(b"\1\0\1\0" + b"\xff" * 140, "q4_k", (1, 256), device=device)
    recorder = CommandRecorder(device)
    return checked(recorder, [(record_linear(recorder, np.ones(256), weight), [256 * 63 * 14 * 2.0**-24])])


def _under(device: Device, software: bool, build: Callable[[], Case]) -> Case:
    with Assuming(device.capabilities.plainest(software)):
        return build()


def _experts(tokens: int) -> Use:
    return ExpertsUse(Problem(tokens, 96, 256, ("q4_k", "q4_k", "mxfp4"), True), 8, 2, "silu", residual=True)


def _use_cases(device: Device, uses: Iterable[Use]) -> dict[str, Callable[[], Case]]:
    return {use.describe(device): partial(use.check, device) for use in uses}


def _llama_uses(device: Device) -> Iterator[Use]:
    """Of decode and of a long prompt, for Llama 3.1 8B as a Q4_K_M file."""
    for mixed in (False, True):
        checkpoint = RandomLlama("Llama", replace(SHAPES["Llama 3.1 8B"], layers=1), mixed)
        yield from Plan(checkpoint, like=device).uses(STEP_TOKENS)


def _cases(device: Device) -> Iterator[tuple[str, Callable[[], Case]]]:
    for dtype in FORMATS:
        yield f"decoder {dtype}", partial(EmbeddingUse(dtype).check, device)
        if repacks_on_device(device, LEAST_DEVICE_BYTES):
            yield f"repacking {dtype}", partial(RepackUse(dtype).check, device)
    yield "subnormal f16 scales", partial(_subnormal_scale, device)
    variants = [("software_vector", 1), ("software_tiled", 19), ("vector", 1), ("vector", 2), ("tiled", 19)]
    if size := subgroup_size(device):
        variants.append(("vector_subgroup", 1))
        if size % 16 == 0:
            variants.append(("q4k_metal_simd16", 1))
    if device.capabilities.matrix_units:
        variants.append(("matrix", 19))
    for variant, batch in variants:
        yield f"fused FFN, {variant}, B = {batch}", partial(_fused_ffn, device, variant, batch)
    if device.capabilities.packed_dot:
        for stage, name in [(Stage.PROMPT, "8-bit"), (Stage.ANSWER, "16-bit")]:
            use = MatmulUse(
                Problem(12, 4096, 4096, ("q4_k", "q4_k"), True, "fast", stage), norm=True, activation="silu"
            )
            yield f"fused FFN, {name} activations", partial(use.check, device)
    by_kind = {
        "RMSNorm": partial(norms.rmsnorm, device, 9, 577),
        "RMSNorm backward": partial(norms.rmsnorm_backward, device, 70, 64),
        "sampling": partial(steps.sampling, device, 5003),
        "cross-entropy": partial(families.CROSS_ENTROPY.check, device),
        "convolution": partial(families.CONVOLUTION.check, device),
        "squared error": partial(families.SQUARED_ERROR.check, device),
        "attention, decode": partial(steps.attention, device, Heads(4, 2, 8, 8**-0.5), 600, 1),
        "attention, prefill": partial(steps.attention, device, Heads(4, 2, 8, 8**-0.5), 150, 21),
        "attention, 8-bit cache in parts": partial(
            steps.attention, device, Heads(4, 2, 8, 8**-0.5), 70, 21, dtype="q8_0", parts=2
        ),
        "Gated DeltaNet": partial(steps.delta_net, device, 40),
        "experts, decode": partial(_experts(1).check, device),
        "experts, prefill": partial(_experts(128).check, device),
        "a LoRA": partial(lora.low_rank, device, True, True),
        "several LoRAs, decode": partial(lora.bank, device, True, True, at_once=True, tile_tokens=1, aligned=True),
        "several LoRAs, prefill": partial(lora.bank, device, True, True, at_once=False, tile_tokens=8, aligned=True),
        "a LoRA's gradients": partial(lora.projection, device),
        "gradients through packed weights": partial(layers.lora_gradients, device, "q4_k"),
        "GRU and its gradients": partial(layers.recurrent, device, "GRU"),
    }
    for name, build in by_kind.items():
        for software in (False, True):
            yield f"{name}, {'software' if software else 'hardware'} schedule", partial(_under, device, software, build)
    for kind in ("RNN", "LSTM"):
        yield f"{kind} and its gradients", partial(layers.recurrent, device, kind)
    yield "FFN layer and its gradients", partial(layers.ffn_layer, device)
    yield "penalties, masks and log-probabilities", partial(steps.logits, device)
    yield "pooling", partial(PoolingUse(MODES).check, device)
    yield from _use_cases(device, [families.RESAMPLING, families.SEARCH]).items()
    yield "Rprop", partial(families.rprop, device, 1031)
    yield "Threefry", partial(families.random_bits, device, 1031)
    yield "random draws", partial(layers.random_draws, device)
    for name in tensor_ops.OPS:
        yield f"tensor ops: {name}", partial(tensor_ops.with_gradients, device, name)
    yield "AdamW", partial(tensor_ops.adamw, device)
    yield from _use_cases(device, _llama_uses(device)).items()


def diagnose(device: Device, plan: BasePlan | None = None) -> Iterator[Finding]:
    """With a `plan`, the checks are those of every shader that its model can use."""
    if plan:
        uses = plan.uses(plan.checked_context(None), {padded(count) for count in range(1, STEP_TOKENS)})
        uses += [LogitsUse(), *(replace(use, in_passes=True) for use in uses if isinstance(use, AttentionUse))]
        cases: Iterable[tuple[str, Callable[[], Case]]] = _use_cases(device, uses).items()
    else:
        cases = _cases(device)
    for name, build in cases:
        try:
            yield Finding(name, as_a_check(device, build).error, None)
        except Error as error:
            yield Finding(name, None, str(error))
