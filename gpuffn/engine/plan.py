"""How much memory a model needs, found by building and running it on a device that only counts."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpuffn import checks
from gpuffn.engine.runner import Row, Runner
from gpuffn.errors import OutOfMemoryError
from gpuffn.formats import convert
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.source import Source, open_checkpoint
from gpuffn.kernels.sampling import ALL_FILTERS
from gpuffn.kernels.schedules import PRECISIONS
from gpuffn.models import build_decoder
from gpuffn.runtime.device import Device
from gpuffn.runtime.planning import PlanningDevice
from gpuffn.verify.proof import uses_on
from gpuffn.verify.uses import Use

DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 1 << 21


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on the device."""

    weights: int
    kv_cache: int
    """Keys and values, and the state of recurrent layers."""
    scratch: int
    context: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.scratch


class Plan:
    """Making one checks all of a checkpoint's settings and shapes, from its headers."""

    def __init__(
        self,
        source: Source | Checkpoint,
        quantize: str | None = None,
        like: Device | None = None,
        precision: str = "exact",
    ) -> None:
        self.precision = checks.choice("precision", precision, PRECISIONS)
        self.quantize = None if quantize is None else convert.encoder(quantize, "quantize")
        self.checkpoint, self._device = open_checkpoint(source), PlanningDevice(like)
        self.decoder = build_decoder(self.checkpoint, self._device, self.quantize, precision)
        self._weights = self._device.allocated_bytes
        self._runs: dict[tuple[int, int], tuple[MemoryEstimate, list[int]]] = {}

    def checked_context(self, context: int | None) -> int:
        if context is None:
            return min(DEFAULT_CONTEXT, self.decoder.max_positions)
        return checks.integer("context", context, 1, MAX_CONTEXT)

    def _run(self, context: int, slots: int) -> tuple[MemoryEstimate, list[int]]:
        if (context, slots) not in self._runs:
            runner = Runner(self.decoder, slots, context)
            runner.prefill([0] * runner.chunk, Row(0, 0))
            runner.graph(slots, context)
            runner.record_decode(slots, context, forward=False, sample=ALL_FILTERS).abort()  # for its intermediates
            scratch = self._device.allocated_bytes - self._weights - runner.cache.nbytes
            estimate = MemoryEstimate(self._weights, runner.cache.nbytes, scratch, context)
            self._runs = {(context, slots): (estimate, [storage.nbytes for storage in runner.pool.free])}
        return self._runs[context, slots]

    def estimate(self, context: int | None = None, slots: int = 1) -> MemoryEstimate:
        return self._run(self.checked_context(context), slots)[0]

    def scratch_sizes(self, context: int, slots: int) -> list[int]:
        return self._run(context, slots)[1]

    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        """What the model asks of each op in decode, in the longest step of prefill, and in steps of `token_counts`."""
        self._run(context, 1)
        for count in token_counts:
            Runner(self.decoder, count, context).record_decode(count, context).abort()
        return uses_on(self._device)

    def longest_context(self, budget: int) -> int:
        """The longest context, up to the model's own, that fits `budget` bytes; 0 if none does."""
        contexts = range(1, min(self.decoder.max_positions, MAX_CONTEXT) + 1)
        return bisect.bisect_right(contexts, budget, key=lambda context: self.estimate(context).total)

    @contextlib.contextmanager
    def fitting(self, device: Device, context: int, slots: int = 1, loaded: bool = False) -> Iterator[None]:
        """Refuse, with the estimate, what is known not to fit, and what the driver will not allocate in this block."""
        estimate = self.estimate(context, slots)
        try:
            if (free := device.free_bytes) is not None and estimate.total - loaded * estimate.weights > free:
                raise OutOfMemoryError(f"{device.info.name} has room for {free / 1e9:,.2f} GB more")
            yield
        except OutOfMemoryError as error:
            parts = {"weights": estimate.weights, "cache": estimate.kv_cache, "scratch": estimate.scratch}
            raise OutOfMemoryError(
                f"{self.checkpoint.name} needs an estimated {estimate.total / 1e9:,.2f} GB with a context of {context:,} "
                f"({', '.join(f'{name} {size / 1e9:,.2f}' for name, size in parts.items())}). {error}. "
                "Use a shorter context, or quantize."
            ) from error


def estimate_memory(source: Source, *, quantize: str | None = None, context: int | None = None) -> MemoryEstimate:
    """What `load` with these arguments would hold on the device. It reads headers only, and needs no adapter."""
    return Plan(source, quantize).estimate(context)
