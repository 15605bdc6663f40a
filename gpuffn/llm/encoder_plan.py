"""How much memory an encoder needs."""

from collections.abc import Iterable

from gpuffn import checks
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.profile import Profiler
from gpuffn.io.loader import Loader
from gpuffn.llm.dry_run import Footprint, dry_run
from gpuffn.llm.encoder_runner import STEP_TEXTS, STEP_TOKENS, EncoderRunner
from gpuffn.llm.plan import BasePlan, MemoryEstimate
from gpuffn.models.building import pooled_loader, require_no_lora
from gpuffn.models.pooled import Pooled
from gpuffn.verify.proof import uses_on
from gpuffn.verify.use import Use


class EncoderPlan(BasePlan):
    loader: Loader[Pooled]

    def _build(self) -> None:
        for variant in self.variants.values():
            require_no_lora(variant)
        self.loader = pooled_loader(self.checkpoint, self.config, self.quantize, self.precision)
        self.network = self.loader.unfilled(self._device)
        self.max_positions = self.network.max_positions
        self._footprints: dict[tuple[int, int], Footprint] = {}

    def checked_context(self, context: int | None) -> int:
        if context is None:
            return min(self.max_positions, self.network.pooling.max_length or self.max_positions)
        return checks.integer("context", context, 1, self.max_positions)

    def _footprint(self, tokens: int, texts: int) -> Footprint:
        def rehearse() -> EncoderRunner:
            runner = EncoderRunner(self.network, Graphs(self._device, (), Profiler()))
            runner.rehearse(tokens, texts)
            if tokens == STEP_TOKENS:
                # A real step starts with all the scratch buffers at hand. It then picks others, and may need one more.
                runner.rehearse(tokens, texts)
            return runner

        if (tokens, texts) not in self._footprints:
            self._footprints[tokens, texts] = dry_run(self._device, rehearse)
        return self._footprints[tokens, texts]

    def scratch_sizes(self) -> list[int]:
        return self._footprint(STEP_TOKENS, STEP_TEXTS).scratch

    def scratch_buffers(self, context: int, sequences: int) -> list[int]:
        return self._footprint(STEP_TOKENS, STEP_TEXTS).buffers

    def cache_buffers(self, tokens: int, sequences: int) -> list[int]:
        """It has no cache, but a text that is longer than a step has scratch memory of its own."""
        return list(self._footprint(tokens, 1).scratch) if tokens > STEP_TOKENS else []

    def _estimate(self, context: int, sequences: int) -> MemoryEstimate:
        scratch = sum(self.scratch_buffers(context, sequences) + self.cache_buffers(context, sequences))
        return MemoryEstimate(self.weights, 0, scratch, context, sequences)

    def _least(self, context: int, needed: int) -> MemoryEstimate:
        return self._estimate(needed, 1)

    def uses(self, context: int, token_counts: Iterable[int] = ()) -> list[Use]:
        for count in token_counts:
            self._footprint(count, STEP_TEXTS)
        return uses_on(self._device)
