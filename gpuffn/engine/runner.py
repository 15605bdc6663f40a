"""Runs a scheduler's steps on the device. Each is the replay of a graph, which steps of about its size share."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from gpuffn.engine.allocation import Copy
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.limits import CacheSizing, Limits
from gpuffn.engine.profile import Profiler
from gpuffn.engine.request import Request
from gpuffn.engine.sampler import Outputs, Sampler
from gpuffn.engine.scheduler import Run, with_rows
from gpuffn.engine.step_inputs import Shape, StepInputs, length_bound, padded
from gpuffn.kernels.fast_schedules import rounds_prompts_to_bytes
from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.positions import BLOCK
from gpuffn.kernels.stages import STEP_TOKENS, Stage, in_stage
from gpuffn.models.cache import RECURRENT, Cache, Group
from gpuffn.models.decoder import Decoder
from gpuffn.ops.common import recorder
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel, Shader
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import GatherUse

_LOGITS_AT_ONCE = 1 << 24


class Runner:
    def __init__(
        self, decoder: Decoder, context: int, dtype: str, scratch: Sequence[int] = (), profiler: Profiler | None = None
    ) -> None:
        self.decoder, self.context, self.device = decoder, context, decoder.device
        self.step_tokens = min(STEP_TOKENS, decoder.max_step_tokens)
        self.max_outputs = min(
            self.step_tokens, max(1, self.device.limits["max-buffer-size"] // 4 // decoder.vocabulary)
        )
        self.cache = Cache(decoder.cache_specs(), self.device, context, dtype)
        self.sizing = CacheSizing(self.cache.block_bytes, self.step_tokens)
        self.graphs = Graphs(self.device, scratch, profiler or Profiler())
        self.sampler = Sampler(self.graphs, decoder.vocabulary, self.max_outputs)
        self._attention_groups = [group for group in self.cache.sizes if group != RECURRENT]
        self._drawn_rows: dict[Request, int] = {}
        self.has_stages = decoder.precision == "fast" and rounds_prompts_to_bytes(self.device, decoder.weight_dtypes)
        """A step's prompts and its answers go through the model apart. kernels/stages.py says why."""

    def limits(self, sequences: int, blocks: Mapping[Group, int]) -> Limits:
        outputs = min(self.max_outputs, max(sequences, _LOGITS_AT_ONCE // self.decoder.vocabulary // 16 * 16, 16))
        return Limits(min(sequences, outputs), blocks, self.step_tokens, outputs, self.has_stages)

    def grow(self, sizes: Mapping[Group, int]) -> None:
        for group, size in sizes.items():
            if size > self.cache.sizes[group]:
                self.graphs.clear()
                self.cache.grow(group, size)

    def free(self) -> None:
        self.graphs.clear()
        self.cache.free()

    def copy(self, copies: Iterable[Copy]) -> None:
        with self.graphs.recorder() as copying:
            for copy in copies:
                self.cache.record_copy(copying, *copy)

    def shape(
        self, tokens: int, sequences: int, outputs: int, length: int, runs: Sequence[Run] = (), is_prompt: bool = False
    ) -> Shape:
        def tables(group: Group) -> Iterable[Sequence[int]]:
            return (run.tables[group][group.first_visible(run.start) // BLOCK : groups(run.end, BLOCK)] for run in runs)

        stage = Stage.ANY if not self.has_stages else Stage.PROMPT if is_prompt else Stage.ANSWER
        rows = min(padded(tokens, stage), self.step_tokens)
        is_decode = tokens == sequences and stage is not Stage.PROMPT
        return Shape(
            tokens=rows,
            sequences=rows if is_decode else power_of_two(sequences),
            outputs=min(padded(outputs, stage), self.max_outputs),
            length=length_bound(length, self.context),
            is_decode=is_decode,
            gathers=0 < outputs < tokens,
            parts=tuple((group, self.cache.parts(group, tables(group)) or (0,)) for group in self._attention_groups),
            stage=stage,
            precision=self.decoder.precision,
        )

    def prefill_shapes(self, tokens: int, sequences: int, outputs: int, length: int) -> list[Shape]:
        """The passes that a step of this size may need. With stages, its tokens may be all prompts or all answers."""
        shapes = [self.shape(tokens, sequences, outputs, length)]
        return [self.shape(tokens, sequences, 0, length, is_prompt=True), *shapes] if self.has_stages else shapes

    def record(self, shape: Shape, draws: bool) -> StepInputs:
        """Into the open recorder. All that changes between steps of this shape is in the inputs."""
        return in_stage(shape.stage, lambda: self._record(shape, draws))

    def _record(self, shape: Shape, draws: bool) -> StepInputs:
        inputs = StepInputs(shape, self.sampler.drawn)
        x = self.decoder(inputs.batch, self.cache)
        if shape.gathers:
            with proven(self.device, GatherUse()):
                x = record_gather(recorder(), x, inputs.output_rows, recorder().empty((shape.outputs, x.shape[1])))
        if shape.outputs:
            logits = self.sampler.logits(shape.outputs)
            self.decoder.logits(x.span(0, shape.outputs, x.shape[1]), logits)
            if draws:
                self.sampler.record_draw(logits, inputs.settings)
        return inputs

    def _prepared(self, runs: Sequence[Run], draws: bool, is_prompt: bool = False) -> tuple[Graph, Shape]:
        """The graph of one pass through the model, with its inputs written."""
        tokens = sum(len(run.tokens) for run in runs)
        outputs = sum(run.outputs for run in runs)
        shape = self.shape(tokens, len(runs), outputs, max(run.end for run in runs), runs, is_prompt)
        graph, inputs = self.graphs.get((shape, draws), lambda: self.record(shape, draws))
        words = np.frombuffer(inputs.packed(runs, self._drawn_rows), np.uint8)
        self.device.upload(inputs.words.memory.storage, 0, words)
        return graph, shape

    def _by_stage(self, runs: Sequence[Run]) -> tuple[Sequence[Run], Sequence[Run]]:
        """The parts of the runs that are in the prompt stage, and the rest."""
        if not self.has_stages:
            return [], runs
        halves = [run.cut_at(run.request.answer_start) for run in runs]
        return [prompt for prompt, _ in halves if prompt.tokens], [answer for _, answer in halves if answer.tokens]

    def run(self, runs: Sequence[Run], read_earlier_tokens: Callable[[], None]) -> Outputs:
        """Queue a step. The model's part is queued first, so the GPU is busy while the host prepares a draw."""
        self.graphs.timed = []
        draws = self.sampler.is_plain(runs)
        prompts, answers = self._by_stage(runs)
        if prompts and answers:
            prompt_graph, _ = self._prepared(prompts, draws=True, is_prompt=True)
            prompt_graph.replay()
        graph, shape = self._prepared(answers or prompts, draws, is_prompt=not answers)
        self._drawn_rows = {run.request: rows[-1] for run, rows in with_rows(runs) if rows}
        if draws:
            result = self.sampler.replay(graph, runs)
            read_earlier_tokens()
        else:
            graph.replay()
            read_earlier_tokens()
            result = self.sampler.draw(runs, shape.outputs)
        if profile := self.graphs.profiler.active:
            prompt_tokens = sum(
                len(run.tokens) for run in runs if len(run.tokens) - len(run.drafts) > 1 or not run.outputs
            )
            profile.add([each.resolve_profile_timings() for each in self.graphs.timed], prompt_tokens)
        return result

    def rehearse(self, shape: Shape) -> list[Shader]:
        """Record a step, and run nothing. Returns its shaders."""
        self.grow(dict.fromkeys(self.cache.sizes, 1))
        with self.graphs.recorder() as rehearsal:
            self.record(shape, draws=True)
            shaders = Kernel.used_in(rehearsal)
            rehearsal.abort()
        return shaders
