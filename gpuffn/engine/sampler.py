"""From a step's logits to its outputs: hooks, penalties, masks, the draw and log-probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.request import Output, TokenLogprob
from gpuffn.engine.step import Chunk, with_rows
from gpuffn.kernels.logits import EDIT_FIELDS, LOGPROB_FIELDS, record_edits, record_logprobs, record_masks
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.sampling import NO_FILTERS, NO_TOKEN, SETTINGS_WORDS, Filters, filters_for, record_sampling
from gpuffn.ops.common import recorder
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.readback import Readback
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.verify.proof import prove, proven
from gpuffn.verify.uses import LogitsUse, SamplingUse

PendingOutputs = Callable[[], list[list[Output]]]
"""A call waits for a step, and returns a list of outputs for each of its chunks."""
_LEAST_EDITS = 256
_EDIT_WORDS = 4
_WORD_BYTES = 4


class Draw(NamedTuple):
    """All that a recording of the draw depends on."""

    rows: int
    filters: Filters = NO_FILTERS
    edits: int = 0
    has_masks: bool = False
    top_logprobs: int | None = None
    on_a_copy: bool = False
    """The logits are changed, and their log-probabilities are wanted as they were."""


class Sampler:
    def __init__(self, graphs: Graphs, vocabulary: int, most_rows: int) -> None:
        self._graphs = graphs
        self._device = graphs.device
        self._vocabulary = vocabulary
        self._mask_words = groups(vocabulary, 32)
        self.drawn = zeros(most_rows, "u32", device=self._device)
        """The ids of the latest draw stay on the device, where the next step reads them."""
        self._logits = {"model": zeros((1, vocabulary), device=self._device)}
        # Steps take turns with these, since one step is queued before the previous one is read.
        self._readbacks = [Readback(self._device, _WORD_BYTES * most_rows) for _ in range(2)]

    def logits(self, rows: int, copy: bool = False) -> Tensor:
        """Return the tensor into which the model writes its logits or, with `copy`, the one for a copy of them."""
        name = "copy" if copy else "model"
        if name not in self._logits or self._logits[name].shape[0] < rows:
            self._graphs.clear()
            self._logits[name] = zeros((rows, self._vocabulary), device=self._device)
        return self._logits[name].span(0, rows, self._vocabulary)

    def _filters(self, chunks: Sequence[Chunk]) -> Filters:
        samplings = [chunk.request.sampling for chunk in chunks if chunk.outputs]
        with proven(self._device, SamplingUse(self._vocabulary)):
            return filters_for(self._device, self._vocabulary, samplings)

    def is_plain(self, chunks: Sequence[Chunk]) -> bool:
        """Whether the draw needs nothing from the host, so that it can end the model's own graph."""
        is_greedy = True
        for chunk in chunks:
            if not chunk.outputs:
                continue
            request = chunk.request
            if not request.is_plain or request.reads_logits or request.logprobs is not None:
                return False
            if request.sampling.temperature:
                is_greedy = False
        return is_greedy or self._filters(chunks) == NO_FILTERS

    def record_draw(self, logits: Tensor, settings: Tensor, filters: Filters = NO_FILTERS) -> None:
        with proven(self._device, SamplingUse(self._vocabulary)):
            record_sampling(recorder(), logits, settings, self.drawn, filters)

    def record(self, draw: Draw) -> tuple[Tensor, Tensor | None]:
        """Record `draw`. Return its inputs, which are the settings, the edits and the masks, and its log-probabilities."""
        rows = draw.rows
        logits = self.logits(rows, draw.on_a_copy)
        edits_start = rows * SETTINGS_WORDS
        masks_start = edits_start + _EDIT_WORDS * draw.edits
        masks_size = rows * self._mask_words if draw.has_masks else 0
        inputs = zeros(masks_start + masks_size, "u32", device=self._device)
        settings = inputs.span(0, rows, SETTINGS_WORDS)

        if draw.edits or draw.has_masks or draw.top_logprobs is not None:
            prove(self._device, [LogitsUse()])
        if draw.edits:
            record_edits(recorder(), logits, inputs.span(edits_start, draw.edits, _EDIT_WORDS))
        if draw.has_masks:
            record_masks(recorder(), logits, inputs.span(masks_start, rows, self._mask_words))
        self.record_draw(logits, settings, draw.filters)
        if draw.top_logprobs is None:
            return inputs, None
        # A row has an id and a log-probability for the drawn token, and then for each of the likeliest.
        logprobs = zeros((rows, 2 * (draw.top_logprobs + 1)), "u32", device=self._device)
        record_logprobs(recorder(), self.logits(rows), settings, self.drawn, logprobs)
        return inputs, logprobs

    def _edits(self, chunks: Sequence[Chunk]) -> Array:
        """Return the edits of all the rows, padded to a count that many draws share."""
        pieces = []
        for chunk, rows in with_rows(chunks):
            if chunk.request.is_plain:
                continue
            for index, row in enumerate(rows):
                edits = chunk.request.edits(chunk.drafts[:index])
                if edits is not None:
                    edits["row"] = row
                    # A draft model's vocabulary may be padded less than that of the model whose edits these are.
                    pieces.append(edits[edits["token"] < self._vocabulary])
        count = sum(map(len, pieces))
        padded_count = max(_LEAST_EDITS, power_of_two(count)) if count else 0
        padding = np.zeros(padded_count - count, EDIT_FIELDS)
        padding["row"] = NO_TOKEN
        return np.concatenate([*pieces, padding])

    def _masks(self, chunks: Sequence[Chunk], row_count: int) -> bytes:
        """Return a mask for every row, or nothing if no request has one."""
        size = _WORD_BYTES * self._mask_words
        masks = {}
        for chunk, rows in with_rows(chunks):
            mask = chunk.request.mask() if rows else None
            if mask is not None:
                masks[rows[0]] = mask[:size]
        if not masks:
            return b""
        allows_all = b"\xff" * size
        return b"".join([masks.get(row, allows_all) for row in range(row_count)])

    def _show_logits(self, chunks: Sequence[Chunk], logits: Tensor) -> None:
        """Bring their rows to the requests that read logits on the host, and write back what those change."""
        for chunk, rows in with_rows(chunks):
            request = chunk.request
            if rows and request.reads_logits and not request.finish_reason:
                own = logits.span(rows.start * self._vocabulary, len(rows), self._vocabulary)
                changed = request.on_logits(chunk.end - chunk.outputs, own.numpy())
                if changed is not None:
                    own.write(changed)

    def draw(self, chunks: Sequence[Chunk], row_count: int) -> PendingOutputs:
        """Queue the draw of a step that is not plain, whose logits are on their way. Every earlier token must be read."""
        requests = [chunk.request for chunk in chunks if chunk.outputs]
        edits = self._edits(chunks)
        masks = self._masks(chunks, row_count)
        top_logprobs = max([request.logprobs for request in requests if request.logprobs is not None], default=None)
        reads_logits = any(request.reads_logits for request in requests)
        may_change_logits = len(edits) > 0 or bool(masks) or reads_logits
        draw = Draw(
            rows=row_count,
            filters=self._filters(chunks),
            edits=len(edits),
            has_masks=bool(masks),
            top_logprobs=top_logprobs,
            on_a_copy=may_change_logits and top_logprobs is not None,
        )

        logits = self.logits(row_count, draw.on_a_copy)
        if draw.on_a_copy:
            with self._graphs.recorder() as copying:
                copying.copy(self.logits(row_count), logits)
        if reads_logits:
            self._show_logits(chunks, logits)

        graph, (inputs, logprobs) = self._graphs.get(draw, lambda: self.record(draw))
        settings = b"".join([chunk.settings for chunk in chunks])
        data = settings.ljust(_WORD_BYTES * SETTINGS_WORDS * row_count, b"\0") + edits.tobytes() + masks
        self._device.upload(inputs.memory.storage, 0, np.frombuffer(data, np.uint8))
        return self.replay(graph, chunks, logprobs)

    def replay(self, graph: Graph, chunks: Sequence[Chunk], logprobs: Tensor | None = None) -> PendingOutputs:
        """Replay a step's last graph, and start to read its results."""
        self._readbacks.reverse()
        nbytes = _WORD_BYTES * max(1, sum(chunk.outputs for chunk in chunks))
        pending_tokens = self._readbacks[0].start(self.drawn.memory.storage, 0, nbytes, graph.replay_then)

        def plain_outputs() -> list[list[Output]]:
            tokens = pending_tokens.result().cast("I")
            return [[Output(tokens[row]) for row in rows] for _, rows in with_rows(chunks)]

        if logprobs is None:
            return plain_outputs
        pending_logprobs = Readback(self._device, logprobs.nbytes).start(logprobs.memory.storage, 0, logprobs.nbytes)

        def outputs_with_logprobs() -> list[list[Output]]:
            tokens = pending_tokens.result().cast("I")
            entries = np.frombuffer(pending_logprobs.result(), LOGPROB_FIELDS, logprobs.size // 2)
            table = entries.reshape(logprobs.shape[0], -1)
            outputs = []
            for chunk, rows in with_rows(chunks):
                top = chunk.request.logprobs
                outputs.append([Output(tokens[row], _token_logprob(table[row], top)) for row in rows])
            return outputs

        return outputs_with_logprobs


def _token_logprob(entries: Array, top: int | None) -> TokenLogprob | None:
    """Read one row of the table of log-probabilities, for a request that wants the `top` likeliest tokens."""
    if top is None:
        return None
    (token, logprob), *likeliest = entries[: 1 + top].tolist()
    return TokenLogprob(token, logprob, likeliest)
