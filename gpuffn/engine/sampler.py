"""From a step's logits to its outputs: hooks, penalties, masks, the draw and log-probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.request import Output, TokenLogprob
from gpuffn.engine.scheduler import Run, with_rows
from gpuffn.kernels.logits import EDIT_FIELDS, LOGPROB_FIELDS, record_edits, record_logprobs, record_masks
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.sampling import NO_FILTERS, NO_TOKEN, SETTINGS_WORDS, Filters, filters_for, record_sampling
from gpuffn.ops.common import recorder
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.readback import Readback
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.verify.proof import prove, proven
from gpuffn.verify.uses import LogitsUse, SamplingUse

Outputs = Callable[[], list[list[Output]]]
"""Waits for a step, and gives a list for each of its runs."""
_LEAST_EDITS = 256


class Draw(NamedTuple):
    """All that a recording of the draw depends on."""

    rows: int
    filters: Filters = NO_FILTERS
    edits: int = 0
    masks: bool = False
    top: int | None = None
    on_a_copy: bool = False
    """The logits are changed, and their log-probabilities are wanted as they were."""


class Sampler:
    def __init__(self, graphs: Graphs, vocabulary: int, most_rows: int) -> None:
        self._graphs, self._device, self._vocabulary = graphs, graphs.device, vocabulary
        self.drawn = zeros(most_rows, "u32", device=self._device)
        self._logits = {False: zeros((1, vocabulary), device=self._device)}
        """The model's own and, under True, a copy."""
        self._readbacks = [Readback(self._device, 4 * most_rows) for _ in range(2)]

    def logits(self, rows: int, copy: bool = False) -> Tensor:
        if copy not in self._logits or self._logits[copy].shape[0] < rows:
            self._graphs.clear()
            self._logits[copy] = zeros((rows, self._vocabulary), device=self._device)
        return self._logits[copy].span(0, rows, self._vocabulary)

    def _filters(self, runs: Sequence[Run]) -> Filters:
        with proven(self._device, SamplingUse(self._vocabulary)):
            return filters_for(self._device, self._vocabulary, (run.request.sampling for run in runs if run.outputs))

    def is_plain(self, runs: Sequence[Run]) -> bool:
        """Whether the draw needs nothing from the host, so that it can end the model's own graph."""
        requests = [run.request for run in runs if run.outputs]
        if not all(each.is_plain and not each.reads_logits and each.logprobs is None for each in requests):
            return False
        return not any(each.sampling.temperature for each in requests) or self._filters(runs) == NO_FILTERS

    def record_draw(self, logits: Tensor, settings: Tensor, filters: Filters = NO_FILTERS) -> None:
        with proven(self._device, SamplingUse(self._vocabulary)):
            record_sampling(recorder(), logits, settings, self.drawn, filters)

    def record(self, draw: Draw) -> tuple[Tensor, Tensor | None]:
        """Returns its inputs, which are the settings, the edits and the masks, and its log-probabilities."""
        rows, words, logits = draw.rows, groups(self._vocabulary, 32), self.logits(draw.rows, draw.on_a_copy)
        edits_start, masks_start = rows * SETTINGS_WORDS, rows * SETTINGS_WORDS + 4 * draw.edits
        inputs = zeros(masks_start + draw.masks * rows * words, "u32", device=self._device)
        settings, logprobs = inputs.span(0, rows, SETTINGS_WORDS), None
        if draw.edits or draw.masks or draw.top is not None:
            prove(self._device, [LogitsUse()])
        if draw.edits:
            record_edits(recorder(), logits, inputs.span(edits_start, draw.edits, 4))
        if draw.masks:
            record_masks(recorder(), logits, inputs.span(masks_start, rows, words))
        self.record_draw(logits, settings, draw.filters)
        if draw.top is not None:
            logprobs = zeros((rows, 2 * (draw.top + 1)), "u32", device=self._device)
            record_logprobs(recorder(), self.logits(rows), settings, self.drawn, logprobs)
        return inputs, logprobs

    def _edits(self, runs: Sequence[Run]) -> Array:
        pieces = [np.empty(0, EDIT_FIELDS)]
        for run, rows in with_rows(runs):
            for index, row in enumerate(() if run.request.is_plain else rows):
                if (edits := run.request.edits(run.drafts[:index])) is not None:
                    edits["row"] = row
                    pieces.append(edits[edits["token"] < self._vocabulary])  # a draft's vocabulary may be padded less
        count = sum(map(len, pieces))
        padding = np.zeros(max(_LEAST_EDITS, power_of_two(count)) - count if count else 0, EDIT_FIELDS)
        padding["row"] = NO_TOKEN
        return np.concatenate([*pieces, padding])

    def _masks(self, runs: Sequence[Run], count: int) -> bytes:
        size = 4 * groups(self._vocabulary, 32)
        masks = {rows[0]: mask for run, rows in with_rows(runs) if rows and (mask := run.request.mask()) is not None}
        return b"".join(masks[row][:size] if row in masks else b"\xff" * size for row in range(count if masks else 0))

    def draw(self, runs: Sequence[Run], count: int) -> Outputs:
        """For a step that is not plain, whose `count` rows of logits are on their way. Every earlier token must be read."""
        requests, edits, masks = (
            [run.request for run in runs if run.outputs],
            self._edits(runs),
            self._masks(runs, count),
        )
        top = max((each.logprobs for each in requests if each.logprobs is not None), default=None)
        is_changed = bool(len(edits) or masks) or any(each.reads_logits for each in requests)
        draw = Draw(count, self._filters(runs), len(edits), bool(masks), top, is_changed and top is not None)
        logits = self.logits(count, draw.on_a_copy)
        if draw.on_a_copy:
            with self._graphs.recorder() as copying:
                copying.copy(self.logits(count), logits)
        for run, rows in with_rows(runs):
            if rows and run.request.reads_logits and not run.request.finish_reason:
                own = logits.span(rows.start * self._vocabulary, len(rows), self._vocabulary)
                if (changed := run.request.on_logits(run.end - run.outputs, own.numpy())) is not None:
                    own.write(changed)
        graph, (inputs, logprobs) = self._graphs.get(draw, lambda: self.record(draw))
        settings = b"".join(run.settings for run in runs)
        data = settings.ljust(4 * SETTINGS_WORDS * count, b"\0") + edits.tobytes() + masks
        self._device.upload(inputs.memory.storage, 0, np.frombuffer(data, np.uint8))
        return self.replay(graph, runs, logprobs)

    def replay(self, graph: Graph, runs: Sequence[Run], logprobs: Tensor | None = None) -> Outputs:
        """Replay a step's last graph, and start to read its results."""
        self._readbacks.reverse()
        count = sum(run.outputs for run in runs)
        tokens = self._readbacks[0].start(self.drawn.memory.storage, 0, 4 * max(1, count), graph.replay_then)
        if logprobs is not None:
            listed = Readback(self._device, logprobs.nbytes).start(logprobs.memory.storage, 0, logprobs.nbytes)

        def outputs() -> list[list[Output]]:
            drawn = tokens.result().cast("I")
            if logprobs is None:
                return [[Output(drawn[row]) for row in rows] for _, rows in with_rows(runs)]
            table = np.frombuffer(listed.result(), LOGPROB_FIELDS, logprobs.size // 2).reshape(logprobs.shape[0], -1)

            def output(row: int, top: int | None) -> Output:
                (token, logprob), *likeliest = table[row, : 1 + (top or 0)].tolist()
                return Output(drawn[row], None if top is None else TokenLogprob(token, logprob, likeliest))

            return [[output(row, run.request.logprobs) for row in rows] for run, rows in with_rows(runs)]

        return outputs
