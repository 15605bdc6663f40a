"""Runs a scheduler's steps on the device. Each step is the replay of a graph, which steps of about its size share."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from gpuffn.engine.blocks import BlockCopy
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.limits import CacheSizing, Limits
from gpuffn.engine.profile import Profiler
from gpuffn.engine.request import Request
from gpuffn.engine.sampler import PendingOutputs, Sampler
from gpuffn.engine.step import Chunk, with_rows
from gpuffn.engine.step_inputs import StepInputs, StepShape, length_bound, padded
from gpuffn.engine.tower_runner import TowerRunner
from gpuffn.kernels.fast_schedules import rounds_prompts_to_bytes
from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.operands import power_of_two
from gpuffn.kernels.stages import STEP_TOKENS, Stage, in_stage
from gpuffn.models.base import Decoder
from gpuffn.models.lora import MixedDecoder
from gpuffn.models.vision import Tower
from gpuffn.nn import Experts, Linear
from gpuffn.nn.cache import RECURRENT, Cache, Group
from gpuffn.nn.lora import with_tiles
from gpuffn.ops.common import recorder
from gpuffn.ops.widening import widened
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel, Shader
from gpuffn.verify.indexing import GatherUse
from gpuffn.verify.proof import proven

_LOGITS_AT_ONCE = 1 << 24


def _survey(decoder: Decoder) -> tuple[int, set[str]]:
    """The most values that one token has in any activation, and the dtypes of the weights that are multiplied by."""
    widest = decoder.hidden_size
    dtypes: set[str] = set()
    for name, layer in decoder.named_modules():
        if isinstance(layer, Linear):
            dtypes |= {part.dtype for part in (layer.weight if isinstance(layer.weight, tuple) else [layer.weight])}
            if not name.startswith("lm_head"):
                widest = max(widest, layer.in_features, layer.out_features)
        elif isinstance(layer, Experts):
            dtypes |= {layer.gate_proj.dtype, layer.up_proj.dtype, layer.down_proj.dtype}
    # Q, K and V may be three layers whose outputs are joined.
    return 3 * widest, dtypes


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        context: int,
        dtype: str,
        scratch: Sequence[int] = (),
        profiler: Profiler | None = None,
        tower: Tower | None = None,
        mixed: MixedDecoder | None = None,
    ) -> None:
        """`mixed` runs the steps in which any request names a LoRA."""
        self.decoder = decoder
        self._mixed_decoder = mixed.decoder if mixed else decoder
        self._slots = mixed.slots if mixed else {}
        self.loras = [name for name in self._slots if name is not None]
        self.context = context
        self.device = decoder.device
        widest, weight_dtypes = _survey(decoder)
        self.step_tokens = min(STEP_TOKENS, max(1, self.device.span_bytes // (4 * widest)))
        rows_in_a_buffer = self.device.limits["max-buffer-size"] // 4 // decoder.vocabulary
        if mixed and mixed.changes_head:  # One dispatch writes all that LoRAs add to the logits.
            rows_in_a_buffer = self.device.span_bytes // 4 // decoder.vocabulary
        self.max_outputs = min(self.step_tokens, max(1, rows_in_a_buffer))
        self.cache = Cache(decoder, context, dtype)
        self.sizing = CacheSizing(self.cache.block_bytes, self.step_tokens)
        self.graphs = Graphs(self.device, scratch, profiler or Profiler())
        self.sampler = Sampler(self.graphs, decoder.vocabulary, self.max_outputs)
        self.vision = TowerRunner(tower, self.graphs, self.step_tokens) if tower else None
        self.failed: list[Request] = []
        """The images of these requests failed in the latest step, so nothing that it computed for them is right."""
        self._attention_groups = [group for group in self.cache.sizes if group != RECURRENT]
        self._drawn_rows: dict[Request, int] = {}
        """Each request's latest token is at this row of the sampler's `drawn`."""
        self.has_stages = decoder.precision == "fast" and rounds_prompts_to_bytes(self.device, weight_dtypes)
        """A step's prompts and its answers go through the model apart. kernels/stages.py says why."""

    def limits(self, sequences: int, blocks: Mapping[Group, int]) -> Limits:
        """Return the scheduler's limits for that many sequences and blocks, as far as this runner allows them."""
        usual_outputs = max(16, _LOGITS_AT_ONCE // self.decoder.vocabulary // 16 * 16)
        outputs = min(self.max_outputs, max(sequences, usual_outputs))
        return Limits(
            sequences=min(sequences, outputs),
            blocks=blocks,
            step_tokens=self.step_tokens,
            step_outputs=outputs,
            has_stages=self.has_stages,
        )

    def grow(self, sizes: Mapping[Group, int]) -> None:
        """Grow the cache to that many blocks. The graphs are dropped, since they bind its old buffers."""
        for group, size in sizes.items():
            if size > self.cache.sizes[group]:
                self.graphs.clear()
                self.cache.grow(group, size)

    def free(self) -> None:
        self.graphs.clear()
        self.cache.free()

    def copy(self, copies: Iterable[BlockCopy]) -> None:
        with self.graphs.recorder() as copying:
            for copy in copies:
                self.cache.record_copy(copying, *copy)

    def shape(
        self,
        tokens: int,
        sequences: int,
        outputs: int,
        length: int,
        chunks: Sequence[Chunk] = (),
        is_prompt: bool = False,
    ) -> StepShape:
        """Return the padded shape of a pass. `chunks` decide which parts of the cache it reads."""
        if not self.has_stages:
            stage = Stage.ANY
        elif is_prompt:
            stage = Stage.PROMPT
        else:
            stage = Stage.ANSWER
        parts = []
        for group in self._attention_groups:
            tables = (chunk.visible_blocks(group) for chunk in chunks)
            parts.append((group, self.cache.parts(group, tables) or (0,)))
        rows = min(padded(tokens, stage), self.step_tokens)
        has_images = self.vision is not None and any(chunk.tile_spans for chunk in chunks)
        is_decode = tokens == sequences and stage is not Stage.PROMPT and not has_images
        return StepShape(
            tokens=rows,
            sequences=rows if is_decode else power_of_two(sequences),
            outputs=min(padded(outputs, stage), self.max_outputs),
            length=length_bound(length, self.context),
            is_decode=is_decode,
            gathers=0 < outputs < tokens,
            parts=tuple(parts),
            stage=stage,
            has_images=has_images,
            has_loras=any(chunk.request.lora is not None for chunk in chunks),
        )

    def prefill_shapes(self, tokens: int, sequences: int, outputs: int, length: int) -> list[StepShape]:
        """Return the passes that a step of this size may need. With stages, it may be all prompts or all answers."""
        shape = self.shape(tokens, sequences, outputs, length)
        if not self.has_stages:
            return [shape]
        return [self.shape(tokens, sequences, 0, length, is_prompt=True), shape]

    def with_mixed(self, shapes: Sequence[StepShape]) -> list[StepShape]:
        """Return these passes, and each of them again with named LoRAs, if the model has any."""
        mixed = [shape._replace(has_loras=True) for shape in shapes] if self.loras else []
        return [*mixed, *shapes]

    def record(self, shape: StepShape, draws: bool) -> StepInputs:
        """Record a pass into the open recorder. With `draws`, the pass ends with a plain draw from its logits."""
        return in_stage(shape.stage, lambda: self._record(shape, draws))

    def _record(self, shape: StepShape, draws: bool) -> StepInputs:
        image_rows = self.vision.rows(shape.tokens) if self.vision and shape.has_images else None
        inputs = StepInputs(shape, self.cache, self.sampler.drawn, image_rows)
        decoder = self._mixed_decoder if shape.has_loras else self.decoder
        x = recorder().contiguous(widened(with_tiles(inputs.token_tiles, lambda: decoder(inputs.batch))))
        if shape.gathers:
            with proven(self.device, GatherUse()):
                x = record_gather(recorder(), x, inputs.output_rows, recorder().empty((shape.outputs, x.shape[1])))
        if shape.outputs:
            logits = self.sampler.logits(shape.outputs)
            rows = x.span(0, shape.outputs, x.shape[1])
            result = with_tiles(inputs.output_tiles, lambda: decoder.logits(rows, logits))
            if result.memory is not logits.memory:
                recorder().copy(result, logits)
            if draws:
                self.sampler.record_draw(logits, inputs.settings)
        return inputs

    def _prepared(self, chunks: Sequence[Chunk], draws: bool, is_prompt: bool) -> tuple[Graph, StepShape]:
        """Write the inputs of one pass through the model, and return its graph."""
        tokens = 0
        outputs = 0
        length = 0
        for chunk in chunks:
            tokens += len(chunk.tokens)
            outputs += chunk.outputs
            length = max(length, chunk.end)
        shape = self.shape(tokens, len(chunks), outputs, length, chunks, is_prompt)
        if self.vision and shape.has_images:
            self.failed += self.vision.write_rows(chunks)
        graph, inputs = self.graphs.get((shape, draws), lambda: self.record(shape, draws))
        words = np.frombuffer(inputs.packed(chunks, self._drawn_rows, self._slots), np.uint8)
        self.device.upload(inputs.words.memory.storage, 0, words)
        return graph, shape

    def _passes(self, chunks: Sequence[Chunk]) -> list[tuple[Sequence[Chunk], bool]]:
        """Split a step into its passes, in their order. Each has its chunks, and whether it is of the prompt stage.

        A prompt that names no LoRA never joins one that does, since other shaders would give it other bits.
        """
        if not self.has_stages:
            return [(chunks, False)]
        prompts: list[Chunk] = []
        named_prompts: list[Chunk] = []
        answers = []
        for chunk in chunks:
            prompt, answer = chunk.split_at(chunk.request.answer_start)
            if prompt.tokens:
                (prompts if chunk.request.lora is None else named_prompts).append(prompt)
            if answer.tokens:
                answers.append(answer)
        passes = [(prompts, True), (named_prompts, True), (answers, False)]
        return [(own, is_prompt) for own, is_prompt in passes if own]

    def run(self, chunks: Sequence[Chunk], read_earlier_tokens: Callable[[], None]) -> PendingOutputs:
        """Queue a step. The model's part is queued first, so the GPU is busy while the host prepares a draw."""
        self.graphs.timed = []
        self.failed = []
        draws = self.sampler.is_plain(chunks)
        *earlier, (last, is_prompt) = self._passes(chunks)
        for prompts, _ in earlier:
            prompt_graph, _ = self._prepared(prompts, draws=True, is_prompt=True)
            prompt_graph.replay()
        graph, shape = self._prepared(last, draws, is_prompt)
        self._drawn_rows = {chunk.request: rows[-1] for chunk, rows in with_rows(chunks) if rows}
        if draws:
            outputs = self.sampler.replay(graph, chunks)
            read_earlier_tokens()
        else:
            graph.replay()
            read_earlier_tokens()
            outputs = self.sampler.draw(chunks, shape.outputs)
        if profile := self.graphs.profiler.active:
            prompt_tokens = sum(len(chunk.tokens) for chunk in chunks if chunk.is_prefill)
            profile.add([timed.resolve_profile_timings() for timed in self.graphs.timed], prompt_tokens)
        return outputs

    def rehearse(self, shape: StepShape) -> list[Shader]:
        """Record a step without running it, and return its shaders."""
        self.grow(dict.fromkeys(self.cache.sizes, 1))
        with self.graphs.recorder() as rehearsal:
            self.record(shape, draws=True)
            shaders = Kernel.used_in(rehearsal)
            rehearsal.abort()
        return shaders
