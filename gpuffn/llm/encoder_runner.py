"""Runs an encoder's steps on a device."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.graphs import Graphs, captured
from gpuffn.engine.packing import PackedInputs
from gpuffn.engine.step_inputs import padded
from gpuffn.kernels.operands import power_of_two
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.llm.texts import Text
from gpuffn.models.pooled import Pooled
from gpuffn.ops.common import recorder
from gpuffn.runtime.current import within
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros

STEP_TOKENS = 2048
STEP_TEXTS = 256


class _Step:
    """Making one records it, into the open recorder. It ends with a row of `results` for each text."""

    def __init__(self, network: Pooled, tokens: int, results: Tensor) -> None:
        self._inputs = PackedInputs(results.device, tokens)
        self._texts = zeros((len(results), 4), "u32", device=results.device)
        # Rounded to bytes, a text's vector would depend on the other texts in its step.
        vectors = in_stage(Stage.ANSWER, lambda: network(self._inputs.batch, self._texts, results.shape[1]))
        recorder().copy(vectors, results)

    def write(self, texts: Sequence[Text]) -> None:
        starts = self._inputs.write([text.ids for text in texts], [text.second_text for text in texts])
        # A row of padding pools the first token alone.
        rows = np.tile([0, 0, 1, 0], (len(self._texts), 1))
        rows[: len(texts), :3] = starts[:, None] + [(0, text.first_pooled, len(text.ids)) for text in texts]
        self._texts.write(rows)


class EncoderRunner:
    """All that an encoder holds on its device."""

    def __init__(self, network: Pooled, graphs: Graphs) -> None:
        self._network = network
        self.graphs = graphs
        self._results = zeros(STEP_TEXTS * network.size, device=graphs.device)

    def start(self, texts: Sequence[Text], tokens: int, dimensions: int) -> Callable[[], Array]:
        """Queue one step. The function that it returns waits for the results."""
        graphs = self.graphs
        rows = padded(tokens)
        results = self._results.span(0, power_of_two(len(texts)), dimensions)

        def record() -> _Step:
            return _Step(self._network, rows, results)

        graphs.timed = []
        if rows <= STEP_TOKENS or graphs.profiler.active:
            graph, step = graphs.get((rows, results.shape), record)
        else:  # The memory of one long text is not kept.
            graph, step = captured(CommandRecorder(graphs.device, "encode"), record)
        step.write(texts)
        graph.replay()
        if profile := graphs.profiler.active:
            profile.add([each.resolve_profile_timings() for each in graphs.timed], tokens)
        readback = results.start_read()
        return lambda: results.from_bytes(readback.result())[: len(texts)]

    def rehearse(self, tokens: int, texts: int) -> None:
        """Record a step without running it."""
        rehearsal = self.graphs.recorder()
        within(rehearsal, lambda: _Step(self._network, tokens, self._results.span(0, texts, self._network.size)))
        rehearsal.abort()
