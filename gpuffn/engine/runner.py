"""Runs a decoder over a cache of `slots` sequences: prefill in chunks, and decode as replayed graphs."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.profile import Profiler
from gpuffn.errors import NumericalError
from gpuffn.kernels.attention import SHORT_CONTEXT
from gpuffn.kernels.operands import chunks, row_span
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.sampling import NO_FILTERS, SETTINGS_WORDS, Filters, Sampler
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache
from gpuffn.models.decoder import Decoder
from gpuffn.runtime.current import within
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel, Shader
from gpuffn.runtime.memory import Pool
from gpuffn.runtime.readback import Readback
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import SamplingUse

PREFILL_TOKENS = 512
_LOGITS_AT_ONCE = 1 << 23


class Row(NamedTuple):
    """One token of a step. The fields are those of shaders/lib/positions.wgsl."""

    position: int
    slot: int
    long_rope: bool = False
    unused: int = 0


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        slots: int,
        capacity: int,
        scratch: Sequence[int] = (),
        bans: Mapping[int, int] | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        """`scratch` has the sizes of the buffers that the largest steps need, which are then set aside at once."""
        self.decoder, self.slots, self.capacity = decoder, slots, capacity
        self.device = device = decoder.device
        self.chunk = min(PREFILL_TOKENS, capacity, decoder.max_step_tokens)
        self.cache = Cache(decoder.cache_specs(), device, slots, capacity)
        self._profiler = profiler or Profiler()
        with proven(device, SamplingUse(decoder.vocabulary)):
            self.sampler = Sampler(device, slots, decoder.vocabulary, bans)
        # Steps run one after another and leave nothing in their intermediates, so they all share these.
        self.pool = Pool(device, slack=math.inf)
        self.pool.returned += [device.allocate(size) for size in scratch]
        # A step's rows and then their sampling settings, so that one write serves both.
        self._inputs = zeros(slots * (len(Row._fields) + SETTINGS_WORDS), "u32", device=device)
        self._logits = zeros((slots, decoder.vocabulary), device=device)
        self._readbacks = [Readback(device, 4 * slots) for _ in range(2)]
        self._graphs: dict[tuple[int, bool, Filters | None], dict[int, Graph]] = {}

    def _recorder(self, label: str, timed: bool = False) -> CommandRecorder:
        recorder = CommandRecorder(self.device, label, profile=timed)
        recorder.pool = self.pool
        return recorder

    def _prompt(self, tokens: Sequence[int], first: Row) -> Batch:
        bounds = range(first.position, first.position + len(tokens))
        table = tensor([(position, *first[1:]) for position in bounds], "u32", device=self.device)
        positions = Positions(table, 1, bounds, range(first.slot, first.slot + 1))
        return Batch(tensor(tokens, "u32", device=self.device), positions)

    def prefill(self, tokens: Sequence[int], first: Row, logits: Tensor | None = None) -> None:
        """Put at most `chunk` tokens into the cache, and their logits into `logits` if it is given."""
        profile = self._profiler.active
        with self._recorder("prefill", timed=profile is not None) as recorder:
            x = self.decoder(self._prompt(tokens, first), self.cache)
            if logits is not None:
                self.decoder.logits(x, logits)
        if profile:
            profile.add_prefill(recorder.resolve_profile_timings(), len(tokens))

    def snapshot(self, slot: int, restore: bool = False) -> None:
        """Copy a slot's recurrent state aside, or back."""
        with self._recorder("snapshot") as recorder:
            self.cache.record_snapshot(recorder, slot, restore)

    def overflow(self, slot: int, length: int) -> NumericalError | None:
        """The error for a sequence whose NaN began in the cache."""
        if self.cache.has_overflowed(slot, length):
            return NumericalError("A key or a value of this model is over 65,504, and overflows the f16 cache")
        return None

    def logits(self, tokens: Sequence[int], first: Row) -> Array:
        """Prefill any number of tokens, and return the logits of each."""
        vocabulary = self.decoder.vocabulary
        result = np.empty((len(tokens), vocabulary), np.float32)
        for start, count in chunks(len(tokens), min(self.chunk, max(1, _LOGITS_AT_ONCE // vocabulary))):
            logits = zeros((count, vocabulary), device=self.device)
            self.prefill(tokens[start : start + count], first._replace(position=first.position + start), logits)
            result[start : start + count] = logits.numpy()
        if np.isnan(result.max()) and (error := self.overflow(first.slot, first.position + len(tokens))):
            raise error
        return result

    def record_decode(
        self, count: int, length: int, forward: bool = True, sample: Filters | None = NO_FILTERS, timed: bool = False
    ) -> CommandRecorder:
        """One step of `count` sequences of at most `length` tokens. All that changes between steps is in tensors.

        With None for `sample`, it ends at the logits.
        """
        recorder = self._recorder("decode", timed)
        positions = Positions(self._inputs.span(0, count, 4), count, range(length), range(self.slots))
        logits = row_span(self._logits, 0, count, self.decoder.vocabulary)
        settings = self._inputs.span(4 * count, count, SETTINGS_WORDS)
        if forward:
            batch = Batch(self.sampler.tokens, positions, ids_by_slot=True)
            within(recorder, lambda: self.decoder.logits(self.decoder(batch, self.cache), logits))
            self.sampler.record_bans(recorder, logits, settings)
        if sample is not None:
            self.sampler.record(recorder, logits, positions, settings, sample)
        return recorder

    @property
    def _bounds(self) -> list[int]:
        """The lengths that decode steps are recorded for."""
        return sorted({min(SHORT_CONTEXT, self.capacity), self.capacity})

    def shaders(self, tokens: int) -> list[Shader]:
        """Those of a decode step for one token, and of a step of prefill for more. Nothing is run."""
        found: list[Shader] = []
        if tokens == 1:
            for bound in self._bounds:
                with self.record_decode(1, bound) as recorder:
                    found += [shader for shader in Kernel.used_in(recorder) if shader not in found]
                    recorder.abort()
        else:
            with self._recorder("prefill") as recorder:
                self.decoder(self._prompt([0] * tokens, Row(0, 0)), self.cache)
                found = Kernel.used_in(recorder)
                recorder.abort()
        return found

    def graph(self, count: int, length: int, forward: bool = True, sample: Filters | None = NO_FILTERS) -> Graph:
        """Short sequences have a graph with less to dispatch. Both are made at once, so that no later step makes one."""
        if (key := (count, forward, sample)) not in self._graphs:
            bounds = self._bounds if forward else [self.capacity]
            self._graphs[key] = {bound: self.record_decode(count, bound, forward, sample).capture() for bound in bounds}
        return next(graph for bound, graph in self._graphs[key].items() if length <= bound)

    def decode(
        self, rows: Sequence[Row], settings: Sequence[Array], hooks: Mapping[int, Callable[[Array], Array]]
    ) -> Callable[[], Array]:
        """Feed each row's slot its latest token and sample the next. Returns what waits for every slot's token.

        `hooks` change the logits of some rows on the host, which makes this call wait for them.
        """
        count, length, vocabulary = len(rows), max(rows).position + 1, self.decoder.vocabulary
        words = b"".join([*(struct.pack("<4I", *row) for row in rows), *(each.tobytes() for each in settings)])
        self.device.upload(self._inputs.memory.storage, 0, np.frombuffer(words, np.uint8))
        filters, profile = self.sampler.filters_for(settings), self._profiler.active
        timed: list[CommandRecorder] = []

        def graph(forward: bool, sample: Filters | None) -> Graph:
            if not profile:
                return self.graph(count, length, forward, sample)
            # The same dispatches, each in a pass of its own. It is not kept, so later steps do not pay for that.
            bound = next(bound for bound in self._bounds if length <= bound)
            timed.append(self.record_decode(count, bound, forward, sample, timed=True))
            return timed[-1].capture()

        if filters == NO_FILTERS and not hooks:
            last = graph(forward=True, sample=NO_FILTERS)
        else:  # one graph of the model serves hooks and every set of filters
            graph(forward=True, sample=None).replay()
            for index, hook in hooks.items():
                logits = self._logits.span(index * vocabulary, vocabulary)
                logits.write(hook(logits.numpy()))
            last = graph(forward=False, sample=filters)
        self._readbacks.reverse()
        tokens = self.sampler.tokens
        readback = self._readbacks[0].start(tokens.memory.storage, 0, tokens.nbytes, last.replay_then)
        if profile:
            profile.add_decode(*(recorder.resolve_profile_timings() for recorder in timed))
        return lambda: tokens.from_bytes(readback.result())
