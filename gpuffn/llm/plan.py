"""How much memory a model needs: the weights from its tree, the cache from its specs, and the rest from a dry run."""

import bisect
import copy
import functools
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from gpuffn import checks
from gpuffn.engine.runner import Runner
from gpuffn.engine.sampler import Draw
from gpuffn.errors import OutOfMemoryError, UnsupportedError
from gpuffn.formats import convert
from gpuffn.formats.format import Format
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.loader import Loader
from gpuffn.io.lora import LoRA
from gpuffn.io.source import Source
from gpuffn.kernels.kv_cache import CACHE_DTYPES
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.operands import MAX_CLASSES, groups
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.kernels.sampling import ALL_FILTERS
from gpuffn.llm.dry_run import Footprint, dry_run, in_gigabytes, readable, room_for
from gpuffn.llm.host_weights import Movable, bus_bytes, movable_weights, placement_of
from gpuffn.llm.memory_limit import Companion, MemoryLimit, Room
from gpuffn.llm.tower_plan import TowerPlan
from gpuffn.models.base import Decoder
from gpuffn.models.building import decoder_loader, read_config
from gpuffn.models.lora import MixedDecoder, fitted, mixed_decoder, with_lora
from gpuffn.models.registry import open_checkpoint
from gpuffn.models.towers import find_tower
from gpuffn.nn.cache import cache_specs
from gpuffn.runtime.current import within
from gpuffn.runtime.device import Device
from gpuffn.runtime.planning import PlanningDevice
from gpuffn.verify.proof import uses_on
from gpuffn.verify.use import Use

DEFAULT_CONTEXT = 32768
USUAL_CONTEXT = 4096
"""Where nobody asked for more, memory for this many tokens is enough to start."""
MAX_CONTEXT = 1 << 21
_SCRATCH_LENGTH = 2048  # A step of longer sequences needs no more scratch memory.
_SAMPLED_TENSORS = 24  # These are the last ones, which are more than a whole layer.


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on the device."""

    weights: int
    kv_cache: int
    """Keys and values, and the state of recurrent layers, once every sequence has filled the context."""
    scratch: int
    context: int
    sequences: int = 1
    host: int = 0
    """The weights that lie in the host's memory. They are not part of `weights` or `total`."""
    bus_per_token: int = 0
    """How much of those the GPU reads for each token that one sequence decodes."""

    @property
    def total(self) -> int:
        """The weights, the cache and the scratch memory together."""
        return self.weights + self.kv_cache + self.scratch


def needed_context(context: int, is_asked_for: bool) -> int:
    return context if is_asked_for else min(context, USUAL_CONTEXT)


def _checked_sequences(sequences: int) -> int:
    return checks.integer("sequences", sequences, 1, 1 << 20)


class BasePlan(ABC):
    """A checkpoint's model, on a device that only counts. Making one checks all settings and shapes, from the headers."""

    loader: Loader[Any]
    max_positions: int
    vision: TowerPlan | None = None

    def __init__(
        self,
        source: Source | Checkpoint,
        quantize: str | None = None,
        like: Device | None = None,
        precision: str = "fast",
        cache_dtype: str = "f16",
        variants: Mapping[str, Checkpoint] | None = None,
    ) -> None:
        self.precision = checks.choice("precision", precision, PRECISIONS)
        self.cache_dtype = checks.dtype("cache_dtype", cache_dtype, CACHE_DTYPES)
        self.quantize = None if quantize is None else convert.encoder(quantize, "quantize")
        self.checkpoint = open_checkpoint(source)
        self.variants = dict(variants or {})
        """For each named LoRA, the checkpoint with that LoRA alone."""
        self.config = read_config(self.checkpoint)
        if like and precision == "fast":
            decide_on_matrix_units(like)
        self._like = like
        self._device = PlanningDevice(like)
        self._build()
        self.weights = self._device.allocated_bytes + (self.vision.weights if self.vision else 0)
        """The bytes of all the weights, wherever they lie."""
        self.moved: Sequence[Movable] = ()
        """The weights that lie in the host's memory."""
        self.limit: MemoryLimit | None = None
        self.tile_tokens = MAX_CONTEXT
        """The limit leaves the vision tower room for a tile of this many tokens."""

    @property
    def targets(self) -> dict[str, Format]:
        """The dtype that each of the checkpoint's tensors gets."""
        return self.loader.matching.targets

    @abstractmethod
    def _build(self) -> None:
        """Make the loader, and put the model on the counting device."""

    @abstractmethod
    def checked_context(self, context: int | None) -> int:
        """The context that was asked for, or else the usual one."""

    @abstractmethod
    def _estimate(self, context: int, sequences: int) -> MemoryEstimate: ...

    @abstractmethod
    def _least(self, context: int, needed: int) -> MemoryEstimate:
        """The estimate where only `needed` tokens of the context are used."""

    @abstractmethod
    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        """What the model asks of each op in its usual steps, and in steps of `token_counts`."""

    @abstractmethod
    def scratch_buffers(self, context: int, sequences: int) -> list[int]: ...

    @abstractmethod
    def cache_buffers(self, tokens: int, sequences: int) -> list[int]:
        """The buffers that grow with the length of a sequence."""

    @functools.cached_property
    def _packed_sizes(self) -> dict[str, list[int]]:
        sizes = self.loader.buffer_sizes(self._device)
        return sizes | {"vision": self.vision.weight_buffers()} if self.vision else sizes

    def weight_buffers(self, moved: Sequence[Movable]) -> list[int]:
        """The sizes of the buffers on the GPU where those weights have moved. The small ones count as one."""
        placement = placement_of(moved)
        packed = self._packed_sizes
        small = self.weights - sum(map(sum, packed.values()))
        kept = [size for name, sizes in packed.items() if name not in placement.on_host for size in sizes]
        return [*placement.staging, small, *kept]

    def keep_within(
        self,
        nbytes: int,
        context: int | None,
        sequences: int = 1,
        companions: Sequence[Companion] = (),
        may_move: bool = True,
    ) -> int:
        """Move the weights that must move for the model to fit, and return its context.

        No weight moves for more than the usual context, unless that was asked for.
        """
        longest = self.checked_context(context)
        contexts = range(needed_context(longest, context is not None), longest + 1)
        self.tile_tokens = contexts[0]
        limit = MemoryLimit(nbytes, self.checkpoint.name, companions)
        movable = movable_weights(self.loader, self._packed_sizes) if may_move else []
        self.moved, fitting_context = limit.split(self, movable, contexts, _checked_sequences(sequences))
        self.loader.placement = placement_of(self.moved)
        self.limit = limit
        return fitting_context

    def _with_split(self, whole: MemoryEstimate) -> MemoryEstimate:
        host = sum(sum(weight.buffers) for weight in self.moved)
        scratch = whole.scratch + sum(self.loader.placement.staging)
        return replace(
            whole, weights=whole.weights - host, scratch=scratch, host=host, bus_per_token=bus_bytes(self.moved)
        )

    def estimate(self, context: int | None = None, sequences: int = 1) -> MemoryEstimate:
        return self._with_split(self._estimate(self.checked_context(context), _checked_sequences(sequences)))

    def least(self, context: int, is_asked_for: bool) -> MemoryEstimate:
        """What must fit for the model to start."""
        needed = needed_context(context, is_asked_for)
        return replace(self._with_split(self._least(context, needed)), context=needed)

    def longest_context(self, budget: int, sequences: int = 1) -> int:
        """The longest context, up to the model's own, that fits `budget` bytes. It is 0 if none does."""
        contexts = range(1, min(self.max_positions, MAX_CONTEXT) + 1)
        return bisect.bisect_right(contexts, budget, key=lambda context: self.estimate(context, sequences).total)

    def fitting(self, device: Device, context: int, is_asked_for: bool) -> AbstractContextManager[None]:
        """A block in which the model is loaded, if what it needs to start fits the device."""
        least = self.least(context, is_asked_for)
        parts = in_gigabytes({"weights": least.weights, "cache": least.kv_cache, "scratch": least.scratch})
        size = f"{least.total / 1e9:,.2f} GB with a context of {least.context:,}"
        estimate = f"{self.checkpoint.name} needs an estimated {size} ({parts})"
        if least.host:
            estimate += f", and {least.host / 1e9:,.2f} GB of host memory"
        return room_for(device, least.total, estimate, "Use a shorter context, or quantize.", least.host)


class Plan(BasePlan):
    """The plan of a language model."""

    loader: Loader[Decoder]

    def _build(self) -> None:
        self.loader = decoder_loader(self.checkpoint, self.config, self.quantize, self.precision)
        vocabulary = self.loader.sized.vocabulary
        limit = min(MAX_CLASSES, self._device.span_bytes // 4)
        if vocabulary > limit:
            raise UnsupportedError(
                f"{self.checkpoint.name}: a vocabulary of {vocabulary:,} is over the limit of {limit:,}"
            )
        self.lora = self.checkpoint.lora and self._fitted(self.checkpoint.lora)
        self.loras = {name: self._fitted(each.lora) for name, each in self.variants.items() if each.lora}
        self.decoder = with_lora(self.loader.unfilled(self._device), self.lora)
        self._mixed = self.mixed(self.decoder, self.lora)
        self.max_positions = self.decoder.max_positions
        self._most_context = MAX_CONTEXT if self.decoder.has_rope else min(MAX_CONTEXT, self.max_positions)
        self.sizing = Runner(self.decoder, 1, self.cache_dtype).sizing
        self._footprints: dict[tuple[int, int], Footprint] = {}
        self._find_tower()

    def _fitted(self, lora: LoRA) -> LoRA:
        return fitted(lora, self.loader.sized, self.checkpoint, self.config)

    def _find_tower(self) -> None:
        """The tower is loaded if any request can use it."""
        self.why_blind: dict[str | None, str] = {}
        """For each LoRA whose requests cannot have images, the reason. None stands for naming no LoRA."""
        for lora in (None, *self.variants):
            found = find_tower(self.checkpoint_for(lora), self.decoder, self.sizing.step_tokens)
            if isinstance(found, str):
                self.why_blind[lora] = found
            elif not self.vision:
                self.vision = TowerPlan(found, self._like)

    def checkpoint_for(self, lora: str | None) -> Checkpoint:
        return self.checkpoint if lora is None else self.variants[lora]

    def mixed(self, decoder: Decoder, unnamed: LoRA | None) -> MixedDecoder | None:
        """Put the named LoRAs on the device of `decoder`, whose weights they share."""
        return mixed_decoder(decoder, unnamed, self.loras)

    def _runner(self, context: int) -> Runner:
        return Runner(self.decoder, context, self.cache_dtype, mixed=self._mixed)

    def load(self, device: Device, progress: bool) -> Decoder:
        return with_lora(self.loader.filled(device, progress), self.lora)

    def read_fingerprint(self) -> str:
        """A hash of a few rows of the weights, which tells apart models of one shape.

        Fine-tuning's checkpoints hold it, so the order in which a family sets its modules must not change.
        """
        digest = hashlib.sha256()
        for name in list(self.targets)[-_SAMPLED_TENSORS:]:
            converted = self.checkpoint.tensors[name]
            digest.update(self.checkpoint.own_tensors.get(converted.name, converted).read(0, 1).tobytes())
        return digest.hexdigest()

    def set_lora(self, lora: LoRA) -> None:
        before = self._device.allocated_bytes
        self.lora = lora
        self.decoder = with_lora(self.decoder, lora)
        self._mixed = self.mixed(self.decoder, lora)
        self.weights += self._device.allocated_bytes - before
        self._footprints = {}

    def require_room_for(self, lora: LoRA, context: int) -> None:
        """Refuse a LoRA with which the model would be over its limit."""
        if not self.limit:
            return
        adapted = copy.copy(self)
        adapted.set_lora(lora)
        if not self.limit.holds(adapted, context):
            raise OutOfMemoryError(
                f"With this LoRA, {self.checkpoint.name} does not fit {readable(self.limit.nbytes)} of the GPU's "
                "memory. Use a shorter context or a lower rank, or raise gpu_memory."
            )

    def room(self, context: int, sequences: int) -> Room | None:
        """What the limit, if there is one, leaves for a batch."""
        return self.limit.room(self, context, sequences) if self.limit else None

    def checked_context(self, context: int | None) -> int:
        if context is None:
            return min(DEFAULT_CONTEXT, self.max_positions)
        return checks.integer("context", context, 1, self._most_context)

    def _rehearse(self, context: int, sequences: int) -> Runner:
        """Record the longest step, a decode step, and a draw with every filter."""
        runner = self._runner(context)
        length = min(context, _SCRATCH_LENGTH)
        count = min(sequences, runner.max_outputs)
        prefills = runner.prefill_shapes(min(runner.step_tokens, context * count), count, count, length)
        decode = runner.shape(count, count, count, length)
        for shape in runner.with_mixed([*prefills, decode]):
            runner.rehearse(shape)
        within(runner.graphs.recorder(), lambda: runner.sampler.record(Draw(decode.outputs, ALL_FILTERS)))
        runner.free()  # The cache is counted from its specs.
        return runner

    def _footprint(self, context: int, sequences: int) -> Footprint:
        if (context, sequences) not in self._footprints:
            footprint = dry_run(self._device, lambda: self._rehearse(context, sequences))
            self._footprints[context, sequences] = footprint
        return self._footprints[context, sequences]

    def _estimate(self, context: int, sequences: int) -> MemoryEstimate:
        cache = self.sizing.nbytes(self.sizing.blocks(sequences, context))
        return MemoryEstimate(self.weights, cache, sum(self.scratch_buffers(context, sequences)), context, sequences)

    def _least(self, context: int, needed: int) -> MemoryEstimate:
        scratch = self._footprint(context, 1).total + sum(self._vision_buffers(needed))
        return MemoryEstimate(self.weights, self.sizing.one_sequence(needed), scratch, context)

    def _vision_buffers(self, tokens: int) -> list[int]:
        if not self.vision:
            return []
        # A step with images has their embeddings, and those joined with the text's.
        step_rows = 4 * self.sizing.step_tokens * self.decoder.hidden_size
        return [step_rows, step_rows, *self.vision.scratch_buffers(min(tokens, self.tile_tokens))]

    def scratch_buffers(self, context: int, sequences: int) -> list[int]:
        return self._footprint(context, sequences).buffers + self._vision_buffers(context)

    def cache_buffers(self, tokens: int, sequences: int) -> list[int]:
        layers = Counter(spec.group for spec in cache_specs(self.decoder))
        buffers = []
        for group, blocks in self.sizing.blocks(sequences, tokens).items():
            buffers += [groups(self.sizing.nbytes({group: blocks}), layers[group])] * layers[group]
        return buffers

    def scratch_sizes(self, context: int) -> list[int]:
        return self._footprint(context, 1).scratch

    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        self._footprint(context, 1)
        for count in token_counts:
            runner = self._runner(context)
            if count <= runner.step_tokens:
                for shape in runner.with_mixed(runner.prefill_shapes(count, 1, min(count, runner.max_outputs), 1)):
                    runner.rehearse(shape)
        return uses_on(self._device)
