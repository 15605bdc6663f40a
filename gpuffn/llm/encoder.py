"""A loaded model that embeds or reranks."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.engine import CLOSED
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.isolation import isolated
from gpuffn.engine.packing import packs
from gpuffn.errors import NumericalError, StateError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.pooling import Pooling
from gpuffn.llm.encoder_plan import EncoderPlan
from gpuffn.llm.encoder_runner import STEP_TEXTS, STEP_TOKENS, EncoderRunner
from gpuffn.llm.loaded import Loaded
from gpuffn.llm.texts import Text, Texts, text_list
from gpuffn.models.base import TextEncoder
from gpuffn.progress import progress_bar
from gpuffn.runtime.device import Device
from gpuffn.runtime.process import require_first_process


class Encoder(Loaded):
    """What `load` gives for an embedding model or a reranker. `context` is the most tokens in a text or a pair."""

    def __init__(self, plan: EncoderPlan, context: int, device: Device, progress: bool) -> None:
        super().__init__(plan.checkpoint, context, device)
        self.plan = plan
        self.dimensions = plan.network.size
        graphs = Graphs(device, plan.scratch_sizes(), self._profiler)
        self._runner: EncoderRunner | None = EncoderRunner(plan.loader.filled(device, progress), graphs)
        self._lock = threading.RLock()

    def close(self) -> None:
        """Free its device memory now."""
        self._runner = None

    def texts_for(self, task: str) -> Texts:
        """What checks and tokenizes the texts of a request."""
        pooling = require_task(self.plan.checkpoint, task)
        body = self.plan.network.body
        types = body.type_count if isinstance(body, TextEncoder) else 1
        return Texts(self.tokenizer, pooling, self.context, body.vocabulary, types)

    def embed(
        self,
        texts: Iterable[str] | str,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: bool = True,
    ) -> Array:
        """A vector for each text, as float32 [texts, size]. One text gives one vector.

        `prompt_name` names one of the model's own prompts, such as "query". `dimensions` keeps only that many of the
        first values; a model that normalizes its vectors does so afterwards. A text that is too long is an error, unless
        `truncate` lets its end be dropped.
        """
        listed = text_list("texts", [texts] if isinstance(texts, str) else texts)
        vectors = self.run(self.texts_for("embed").singles(listed, prompt_name, truncate), dimensions, progress)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False, progress: bool = True) -> Array:
        """A score for each document, in their order, as float32 [documents]. A higher one answers the query better."""
        pairs = self.texts_for("rerank").pairs(checks.text("query", query), text_list("documents", documents), truncate)
        return self.run(pairs, None, progress)[:, 0]

    def run(self, texts: Sequence[Text], dimensions: int | None = None, progress: bool = False) -> Array:
        """The results of texts that `texts_for` has prepared. Threads take turns, a step at a time."""
        size = self.dimensions if dimensions is None else checks.integer("dimensions", dimensions, 1, self.dimensions)
        results = np.empty((len(texts), size), np.float32)
        queued: list[tuple[range, Callable[[], Array]]] = []

        def read_oldest() -> None:
            members, result = queued.pop(0)
            values = result()
            results[members.start : members.stop] = values
            if not np.isfinite(values).all():
                raise NumericalError("The model's results are NaN or infinite: its weights may be damaged")
            advance(len(members))

        with progress_bar("Encoding", len(texts), progress) as advance:
            for members, tokens in packs((len(text.ids) for text in texts), STEP_TOKENS, STEP_TEXTS):
                queued.append((members, self._start(texts[members.start : members.stop], tokens, size)))
                if len(queued) > 1:  # The GPU then has the next step to work on meanwhile.
                    read_oldest()
            if queued:
                read_oldest()
        return results

    def _start(self, texts: Sequence[Text], tokens: int, dimensions: int) -> Callable[[], Array]:
        require_first_process()
        with self._lock:
            runner = self._runner
            if not runner:
                raise StateError(CLOSED)
            return isolated(lambda: runner.start(texts, tokens, dimensions))

    def _cannot_generate(self, *arguments: Any, **options: Any) -> NoReturn:
        """An encoder does not generate."""
        raise UnsupportedError(cannot_generate(self.name))

    generate = chat = stream = generate_batch = logits = score = _cannot_generate


def require_task(checkpoint: Checkpoint, task: str) -> Pooling:
    pooling = checkpoint.pooling
    if not pooling:
        raise UnsupportedError(
            f"{checkpoint.name} has no pooling and no classifier, so it cannot {task}: it has no modules.json of "
            "sentence-transformers, or no pooling_type in its GGUF"
        )
    if pooling.task != task:
        raise UnsupportedError(f"{checkpoint.name} cannot {task}: it is a model for {pooling.task}")
    return pooling


def cannot_generate(name: str) -> str:
    return f"{name} is an encoder, for embed or rerank, and cannot generate text"
