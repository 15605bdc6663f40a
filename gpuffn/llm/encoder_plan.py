"""The steps of an encoder, and the memory that they need."""

from collections.abc import Iterable, Sequence

import numpy as np

from gpuffn import checks
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.packing import PackedInputs
from gpuffn.engine.profile import Profiler
from gpuffn.io.loader import Loader
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.llm.plan import BasePlan, MemoryEstimate
from gpuffn.llm.texts import Text
from gpuffn.models import build_pooled
from gpuffn.models.pooled import Pooled
from gpuffn.ops.common import recorder
from gpuffn.runtime.current import within
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.verify.proof import uses_on
from gpuffn.verify.uses import Use

STEP_TOKENS, STEP_TEXTS = 2048, 256


class EncoderStep:
    """Making one records it, into the open recorder. It ends with a row of `results` for each text."""

    def __init__(self, network: Pooled, tokens: int, results: Tensor) -> None:
        self._inputs = PackedInputs(results.device, tokens)
        self._texts = zeros((len(results), 4), "u32", device=results.device)
        # Rounded to bytes, a text's vector would depend on the other texts in its step.
        vectors = in_stage(Stage.ANSWER, lambda: network(self._inputs.batch, self._texts, results.shape[1]))
        recorder().copy(vectors, results)

    def write(self, texts: Sequence[Text]) -> None:
        starts = self._inputs.write([text.ids for text in texts], [text.second_text for text in texts])
        rows = np.tile([0, 0, 1, 0], (len(self._texts), 1))
        rows[: len(texts), :3] = starts[:, None] + [(0, text.first_pooled, len(text.ids)) for text in texts]
        self._texts.write(rows)


class EncoderPlan(BasePlan):
    def _build(self, weights: Loader) -> None:
        self.network, pooling = build_pooled(weights), self.checkpoint.pooling
        self.max_positions = self.network.max_positions
        self._usual_context = min(self.max_positions, (pooling and pooling.max_length) or self.max_positions)

    def checked_context(self, context: int | None) -> int:
        return self._usual_context if context is None else checks.integer("context", context, 1, self.max_positions)

    def _rehearse(self, tokens: int, texts: int) -> list[int]:
        """Returns the sizes of its scratch buffers."""
        graphs = Graphs(self._device, (), Profiler())
        results = zeros((texts, self.network.size), device=self._device)
        within(rehearsal := graphs.recorder(), lambda: EncoderStep(self.network, tokens, results))
        rehearsal.abort()
        return [storage.nbytes for storage in graphs.pool.free]

    def scratch_sizes(self) -> list[int]:
        return self._rehearse(STEP_TOKENS, STEP_TEXTS)

    def _estimate(self, context: int, sequences: int) -> MemoryEstimate:
        sizes = self.scratch_sizes() + (self._rehearse(context, 1) if context > STEP_TOKENS else [])
        return MemoryEstimate(self.weights, 0, sum(sizes) + 4 * STEP_TEXTS * self.network.size, context, sequences)

    def _least(self, context: int, needed: int) -> MemoryEstimate:
        return self._estimate(needed, 1)

    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        for count in token_counts:
            self._rehearse(count, 1)
        return uses_on(self._device)
