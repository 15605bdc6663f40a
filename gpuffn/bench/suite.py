"""What `gpuffn bench` measures."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from gpuffn.bench import products
from gpuffn.bench.ceilings import Ceilings
from gpuffn.bench.models import SHAPES, RandomLlama, check_model, time_model
from gpuffn.bench.timing import seconds_each
from gpuffn.errors import OutOfMemoryError
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.kv_cache import Heads
from gpuffn.llm.loading import load
from gpuffn.llm.model import Model
from gpuffn.runtime.device import Device
from gpuffn.verify import families, norms, steps
from gpuffn.verify.case import Case


def _cases(device: Device) -> Iterator[tuple[str, Callable[[], Case]]]:
    small = device.info.is_software
    hidden, intermediate = (2048, 8192) if small else (4096, 14336)
    ffn = products.Product(device, "q4_k", hidden, intermediate)
    for batch in (1, 2, 8, 32) if small else (1, 2, 4, 8, 32, 128, 512):
        yield (
            f"fused FFN q4_k {hidden} × {intermediate}, B = {batch}",
            functools.partial(ffn.case, batch, products.fused()),
        )
    del ffn
    for dtype in FORMATS:
        product = products.Product(device, dtype, hidden, intermediate, gated=False)
        yield f"linear {dtype} {hidden} × {intermediate}, B = 1", functools.partial(product.case, 1, products.fused())
    rows, heads = 2048 if small else 8000, Heads(32, 8, 128, 128**-0.5)
    length, prompt = (1024, 128) if small else (8192, 512)
    yield f"attention, decode at {length}", lambda: steps.attention(device, heads, length, 1)
    yield f"attention, prefill of {prompt}", lambda: steps.attention(device, heads, prompt, prompt)
    yield "sampling from 128,256, top-k and top-p", lambda: steps.sampling(device, 128_256)
    yield f"RMSNorm {rows} × 4096", lambda: norms.rmsnorm(device, rows, 4096)
    yield f"RMSNorm backward {rows} × 4096", lambda: norms.rmsnorm_backward(device, rows, 4096)
    yield f"Rprop of {rows * 4096:,}", lambda: families.rprop(device, rows * 4096)
    yield f"Threefry, {rows * 4096:,} words", lambda: families.random_bits(device, rows * 4096)


def measure_kernels(device: Device, ceilings: Ceilings) -> Iterator[dict[str, Any]]:
    """Each kernel's share is of the ceiling that it comes nearest to."""
    for name, build in _cases(device):
        case = build()
        seconds = seconds_each({name: case}, 0.3)[name]
        of_memory = case.nbytes / seconds / ceilings.read_bytes_per_second
        of_arithmetic = case.multiply_adds / seconds / ceilings.multiply_adds_per_second
        rate = (case.nbytes, "GB/s") if of_memory >= of_arithmetic else (2 * case.multiply_adds, "GFLOP/s")
        share = max(of_memory, of_arithmetic)
        yield {"name": name, "ms": 1e3 * seconds, "rate": rate[0] / seconds / 1e9, "unit": rate[1], "share": share}


def measure_models(device: Device, ceilings: Ceilings, seconds: float) -> Iterator[dict[str, Any]]:
    prompt, decode = (32, 8) if device.info.is_software else (512, 128)
    for name, shape in SHAPES.items():
        # A guess from the ceilings, at the shares of them that a slow driver reaches.
        expected = (
            3
            * shape.token_weights
            * 5
            * (prompt / ceilings.multiply_adds_per_second + 0.6 * decode / ceilings.read_bytes_per_second)
        )
        if expected > seconds:
            yield {"name": name, "skipped": f"it would take about {expected:.0f} s, and --seconds is {seconds:.0f}"}
            continue
        checkpoint = RandomLlama(name, shape)
        try:
            model = load(checkpoint, context=1024, device=device)
        except OutOfMemoryError as error:
            yield {"name": name, "skipped": str(error)}
            continue
        assert isinstance(model, Model)
        check_model(model, checkpoint)
        prefill, rate = time_model(model, prompt, decode)
        table = checkpoint.tensors["embed_tokens.weight"]
        unread = 0 if shape.tied else table.shape[0] * FORMATS[table.dtype].packed_row_bytes(table.shape[1])
        read = rate * (model.plan.estimate(model.context).weights - unread)
        del model
        yield {
            "name": name,
            "prompt_tokens": prompt,
            "prefill_tokens_per_second": prefill,
            "decode_tokens_per_second": rate,
            "decode_gb_per_second": read / 1e9,
            "share": read / ceilings.read_bytes_per_second,
        }
