"""Runs a decoder over a cache of `slots` sequences: prefill in chunks, and decode as replayed graphs."""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import NumericalError
from gpuffn.kernels.attention import SHORT_CONTEXT, Angles, KVCache
from gpuffn.kernels.delta_net import RecurrentState
from gpuffn.kernels.operands import chunks, row_span
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.sampling import NO_FILTERS, SETTINGS_WORDS, Filters, Sampler
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import Step
from gpuffn.runtime.graph import Graph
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
    ) -> None:
        """`scratch` has the sizes of the buffers that the largest steps need, which are then set aside at once."""
        self.decoder, self.slots, self.capacity = decoder, slots, capacity
        self.device = device = decoder.device
        self.chunk = min(PREFILL_TOKENS, capacity, decoder.max_step_tokens)
        self.states = {part: part.allocate(device, slots, capacity) for part in decoder.stateful}
        self.recurrent_states = [state for state in self.states.values() if isinstance(state, RecurrentState)]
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

    @property
    def cache_bytes(self) -> int:
        return sum(state.nbytes for state in self.states.values() if not isinstance(state, Angles))  # type: ignore[attr-defined]

    def _recorder(self, label: str) -> CommandRecorder:
        recorder = CommandRecorder(self.device, label)
        recorder.pool = self.pool
        return recorder

    @contextlib.contextmanager
    def _prefilling(self, tokens: Sequence[int], first: Row) -> Iterator[tuple[Step, Tensor]]:
        bounds = range(first.position, first.position + len(tokens))
        table = tensor([(position, *first[1:]) for position in bounds], "u32", device=self.device)
        positions = Positions(table, 1, bounds, range(first.slot, first.slot + 1))
        with self._recorder("prefill") as recorder:
            step = Step(
                recorder,
                positions,
                tensor(tokens, "u32", device=self.device),
                False,
                self.states,
                self.decoder.precision,
            )
            yield step, self.decoder(step)

    def prefill(self, tokens: Sequence[int], first: Row) -> None:
        """Put at most `chunk` tokens into the cache."""
        with self._prefilling(tokens, first):
            pass

    def snapshot(self, slot: int, restore: bool = False) -> None:
        """Copy a slot's recurrent state aside, or back."""
        with self._recorder("snapshot") as recorder:
            for state in self.recurrent_states:
                state.record_snapshot(recorder, slot, restore)

    def overflow(self, slot: int, length: int) -> NumericalError | None:
        """The error for a sequence whose NaN began in the cache."""
        if any(isinstance(state, KVCache) and state.has_overflowed(slot, length) for state in self.states.values()):
            return NumericalError("A key or a value of this model is over 65,504, and overflows the f16 cache")
        return None

    def logits(self, tokens: Sequence[int], first: Row) -> Array:
        """Prefill any number of tokens, and return the logits of each."""
        vocabulary = self.decoder.vocabulary
        result = np.empty((len(tokens), vocabulary), np.float32)
        for start, count in chunks(len(tokens), min(self.chunk, max(1, _LOGITS_AT_ONCE // vocabulary))):
            logits = zeros((count, vocabulary), device=self.device)
            with self._prefilling(tokens[start : start + count], first._replace(position=first.position + start)) as (
                step,
                x,
            ):
                self.decoder.head(step, x, logits)
            result[start : start + count] = logits.numpy()
        if np.isnan(result.max()) and (error := self.overflow(first.slot, first.position + len(tokens))):
            raise error
        return result

    def record_decode(
        self, count: int, length: int, forward: bool = True, sample: Filters | None = NO_FILTERS
    ) -> CommandRecorder:
        """One step of `count` sequences of at most `length` tokens. All that changes between steps is in tensors.

        With None for `sample`, it ends at the logits.
        """
        recorder = self._recorder("decode")
        positions = Positions(self._inputs.span(0, count, 4), count, range(length), range(self.slots))
        logits = row_span(self._logits, 0, count, self.decoder.vocabulary)
        settings = self._inputs.span(4 * count, count, SETTINGS_WORDS)
        if forward:
            step = Step(recorder, positions, self.sampler.tokens, True, self.states, self.decoder.precision)
            self.decoder.head(step, self.decoder(step), logits)
            self.sampler.record_bans(recorder, logits, settings)
        if sample is not None:
            self.sampler.record(recorder, logits, positions, settings, sample)
        return recorder

    def graph(self, count: int, length: int, forward: bool = True, sample: Filters | None = NO_FILTERS) -> Graph:
        """Short sequences have a graph with less to dispatch. Both are made at once, so that no later step makes one."""
        if (key := (count, forward, sample)) not in self._graphs:
            bounds = sorted({min(SHORT_CONTEXT, self.capacity), self.capacity}) if forward else [self.capacity]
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
        filters = self.sampler.filters_for(settings)
        if filters == NO_FILTERS and not hooks:
            last = self.graph(count, length)
        else:  # one graph of the model serves hooks and every set of filters
            self.graph(count, length, sample=None).replay()
            for index, hook in hooks.items():
                logits = self._logits.span(index * vocabulary, vocabulary)
                logits.write(hook(logits.numpy()))
            last = self.graph(count, length, forward=False, sample=filters)
        self._readbacks.reverse()
        tokens = self.sampler.tokens
        readback = self._readbacks[0].start(tokens.memory.storage, 0, tokens.nbytes, last.replay_then)
        return lambda: tokens.from_bytes(readback.result())
