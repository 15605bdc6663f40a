"""How much memory a model needs: the cache from its specs, and the rest from a run on a device that only counts."""

import bisect
import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gpuffn import checks
from gpuffn.engine.runner import Runner
from gpuffn.engine.sampler import Draw
from gpuffn.errors import OutOfMemoryError
from gpuffn.formats import convert
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.loader import Loader
from gpuffn.io.lora import LoRA
from gpuffn.io.source import Source, open_checkpoint
from gpuffn.kernels.kv_cache import CACHE_DTYPES
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.kernels.sampling import ALL_FILTERS
from gpuffn.models import build_decoder
from gpuffn.models.lora import fitted, with_lora
from gpuffn.runtime.current import within
from gpuffn.runtime.device import Device
from gpuffn.runtime.planning import PlanningDevice
from gpuffn.verify.proof import uses_on
from gpuffn.verify.uses import Use

DEFAULT_CONTEXT = 32768
USUAL_CONTEXT = 4096
"""Where nobody asked for more, memory for this many tokens is enough to start."""
MAX_CONTEXT = 1 << 21
_SCRATCH_LENGTH = 2048  # a step of longer sequences needs no more
_SAMPLED_TENSORS = 24  # the last ones, which are more than a whole layer


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on the device."""

    weights: int
    kv_cache: int
    """Keys and values, and the state of recurrent layers, once every sequence has filled the context."""
    scratch: int
    context: int
    sequences: int = 1

    @property
    def total(self) -> int:
        """The weights, the cache and the scratch memory together."""
        return self.weights + self.kv_cache + self.scratch


class BasePlan(ABC):
    """Making one checks all of a checkpoint's settings and shapes, from its headers."""

    max_positions: int

    def __init__(
        self,
        source: Source | Checkpoint,
        quantize: str | None = None,
        like: Device | None = None,
        precision: str = "fast",
        cache_dtype: str = "f16",
    ) -> None:
        self.precision = checks.choice("precision", precision, PRECISIONS)
        self.cache_dtype = checks.dtype("cache_dtype", cache_dtype, CACHE_DTYPES)
        self.quantize = None if quantize is None else convert.encoder(quantize, "quantize")
        self.checkpoint = open_checkpoint(source)
        if like and precision == "fast":
            decide_on_matrix_units(like)
        self._device = PlanningDevice(like)
        self._build(weights := self.loader(self._device))
        self.weights, self.targets = self._device.allocated_bytes, weights.targets

    def loader(self, device: Device) -> Loader:
        return Loader(self.checkpoint, device, self.quantize, self.precision)

    @abstractmethod
    def _build(self, weights: Loader) -> None: ...

    @abstractmethod
    def checked_context(self, context: int | None) -> int: ...

    @abstractmethod
    def _estimate(self, context: int, sequences: int) -> MemoryEstimate: ...

    @abstractmethod
    def _least(self, context: int, needed: int) -> MemoryEstimate:
        """What must fit for the model to start."""

    @abstractmethod
    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]: ...

    def estimate(self, context: int | None = None, sequences: int = 1) -> MemoryEstimate:
        return self._estimate(self.checked_context(context), checks.integer("sequences", sequences, 1, 1 << 20))

    def longest_context(self, budget: int, sequences: int = 1) -> int:
        """The longest context, up to the model's own, that fits `budget` bytes; 0 if none does."""
        contexts = range(1, min(self.max_positions, MAX_CONTEXT) + 1)
        return bisect.bisect_right(contexts, budget, key=lambda context: self.estimate(context, sequences).total)

    @contextlib.contextmanager
    def fitting(self, device: Device, context: int, needed: int) -> Iterator[None]:
        """Refuse, with the estimate, what is known not to fit, and what the driver will not allocate in this block.

        Of the `context`, `needed` tokens must fit.
        """
        estimate = self._least(context, needed)
        try:
            if (free := device.free_bytes) is not None and estimate.total > free:
                raise OutOfMemoryError(f"{device.info.name} has room for {free / 1e9:,.2f} GB more")
            yield
        except OutOfMemoryError as error:
            parts = {"weights": estimate.weights, "cache": estimate.kv_cache, "scratch": estimate.scratch}
            raise OutOfMemoryError(
                f"{self.checkpoint.name} needs an estimated {estimate.total / 1e9:,.2f} GB with a context of {needed:,} "
                f"({', '.join(f'{name} {size / 1e9:,.2f}' for name, size in parts.items())}). {error}. "
                "Use a shorter context, or quantize."
            ) from error


class Plan(BasePlan):
    """Of a language model."""

    def _build(self, weights: Loader) -> None:
        self.decoder = build_decoder(weights)
        self.lora = fitted(self.checkpoint.lora, self.decoder) if self.checkpoint.lora else None
        self.decoder = with_lora(self.decoder, self.lora)
        self.max_positions = self.decoder.max_positions
        self._sizing = Runner(self.decoder, 1, self.cache_dtype).sizing  # the runner's own memory goes with it
        self._runs: dict[tuple[int, int], tuple[MemoryEstimate, list[int]]] = {}

    def read_fingerprint(self) -> str:
        """A hash of a few rows of the weights, which tells apart models of one shape."""
        sampled = (self.checkpoint.tensors[name] for name in list(self.targets)[-_SAMPLED_TENSORS:])
        return hashlib.sha256(b"".join(each.read(0, 1).tobytes() for each in sampled)).hexdigest()

    def set_lora(self, lora: LoRA) -> None:
        self.lora, self.decoder, self._runs = lora, with_lora(self.decoder, lora), {}
        self.weights = self._device.allocated_bytes

    def checked_context(self, context: int | None) -> int:
        if context is None:
            return min(DEFAULT_CONTEXT, self.decoder.max_positions)
        return checks.integer("context", context, 1, MAX_CONTEXT)

    def _run(self, context: int, sequences: int) -> tuple[MemoryEstimate, list[int]]:
        if (context, sequences) not in self._runs:
            runner, length = Runner(self.decoder, context, self.cache_dtype), min(context, _SCRATCH_LENGTH)
            count = min(sequences, runner.max_outputs)
            for shape in runner.prefill_shapes(min(runner.step_tokens, context * count), count, count, length):
                runner.rehearse(shape)
            runner.rehearse(decode := runner.shape(count, count, count, length))
            within(runner.graphs.recorder(), lambda: runner.sampler.record(Draw(decode.outputs, ALL_FILTERS)))
            runner.free()
            cache = self._sizing.nbytes(self._sizing.blocks(sequences, context))
            estimate = MemoryEstimate(
                self.weights, cache, self._device.allocated_bytes - self.weights, context, sequences
            )
            self._runs = {(context, sequences): (estimate, [storage.nbytes for storage in runner.graphs.pool.free])}
        return self._runs[context, sequences]

    def _estimate(self, context: int, sequences: int) -> MemoryEstimate:
        return self._run(context, sequences)[0]

    def _least(self, context: int, needed: int) -> MemoryEstimate:
        return replace(self.estimate(context), kv_cache=self._sizing.one_sequence(needed))

    def scratch_sizes(self, context: int) -> list[int]:
        return self._run(context, 1)[1]

    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        """What the model asks of each op in decode, in the longest step, and in steps of `token_counts`."""
        self._run(context, 1)
        for count in token_counts:
            runner = Runner(self.decoder, context, self.cache_dtype)
            if count <= runner.step_tokens:
                for shape in runner.prefill_shapes(count, 1, min(count, runner.max_outputs), 1):
                    runner.rehearse(shape)
        return uses_on(self._device)
