"""/v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

import asyncio
import base64
import functools
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from gpuffn.checks import Array
from gpuffn.engine.packing import packs
from gpuffn.errors import ArgumentError, too_long
from gpuffn.llm.encoder import Encoder
from gpuffn.llm.encoder_runner import STEP_TEXTS, STEP_TOKENS
from gpuffn.llm.texts import Text
from gpuffn.serve.protocol import Body, Items, ModelRequest, RequestError

MAX_TEXTS = 2048
BODY_BYTES = 16 << 20
_STEPS_AT_ONCE = 4
Check = Callable[[], Awaitable[None]]
"""It raises when the work is no longer wanted."""


@functools.cache
def _openai_vocabulary() -> Any:
    import tiktoken

    return tiktoken.get_encoding("cl100k_base")


def _from_openai_ids(ids: list[int]) -> str:
    """LangChain sends ids of OpenAI's own vocabulary. Taken for the model's, they would give wrong vectors unnoticed."""
    try:
        return str(_openai_vocabulary().decode(ids))
    except (KeyError, OverflowError, OSError, ValueError) as error:
        raise RequestError(
            400,
            f"input has token ids, which could not be read as OpenAI's cl100k_base ({type(error).__name__}). Send text "
            "instead; in LangChain, set check_embedding_ctx_length=False.",
            "input",
        ) from error


async def run_in_turns(
    encoder: Encoder, texts: Sequence[Text], dimensions: int | None, turn: asyncio.Lock, check: Check
) -> Array:
    """Requests wait for their `turn` on the event loop. In threads, they would leave none for other requests."""
    parts = []
    for members, _ in packs(
        (len(text.ids) for text in texts), _STEPS_AT_ONCE * STEP_TOKENS, _STEPS_AT_ONCE * STEP_TEXTS
    ):
        async with turn:
            await check()
            parts.append(await run_in_threadpool(encoder.run, texts[members.start : members.stop], dimensions))
    return np.concatenate(parts)


class EncoderRequest(ModelRequest):
    ignored: ClassVar = frozenset({"user", "keep_alive"})
    truncate: bool | None = None

    @property
    def width(self) -> int | None:
        """How many values of each result are wanted, if not all."""
        return None

    def texts(self, encoder: Encoder, truncates_by_default: bool) -> list[Text]:
        truncate = truncates_by_default if self.truncate is None else self.truncate
        try:
            return self._texts(encoder, truncate)
        except ArgumentError as error:
            if error.code != "context_length_exceeded" or truncate:
                raise
            # The library's advice is for Python, and many clients cannot add a field.
            fault = str(error).partition(". ")[0]
            advice = 'Split it, send "truncate": true to drop its end, or start the server with --truncate.'
            raise too_long(f"{fault}. {advice}") from error

    def _texts(self, encoder: Encoder, truncate: bool) -> list[Text]:
        raise NotImplementedError

    def answer(self, results: Array) -> dict[str, Any]:
        raise NotImplementedError


def _counted(name: str, values: list[Any]) -> list[Any]:
    if not 0 < len(values) <= MAX_TEXTS:
        raise RequestError(400, f"{name} must have 1 to {MAX_TEXTS} texts, got {len(values)}", name)
    return values


class EmbeddingsRequest(EncoderRequest):
    input: str | Items[str] | Items[int] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None

    @property
    def width(self) -> int | None:
        return self.dimensions

    def _texts(self, encoder: Encoder, truncate: bool) -> list[Text]:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        given = _counted("input", [self.input] if is_one else list(self.input))
        texts = [each if isinstance(each, str) else _from_openai_ids(each) for each in given]
        return encoder.texts_for("embed").singles(texts, self.prompt_name, truncate)

    def _written(self, vector: Array) -> str | list[float]:
        values = vector.astype("<f4")
        return base64.b64encode(values.tobytes()).decode() if self.encoding_format == "base64" else values.tolist()

    def answer(self, results: Array) -> dict[str, Any]:
        data = (
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(results)
        )
        return {"object": "list", "data": data}


class Document(Body):
    text: str


class RerankRequest(EncoderRequest):
    query: str
    documents: Items[str | Document]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None

    @property
    def _documents(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in _counted("documents", self.documents)]

    def _texts(self, encoder: Encoder, truncate: bool) -> list[Text]:
        return encoder.texts_for("rerank").pairs(self.query, self._documents, truncate)

    def answer(self, results: Array) -> dict[str, Any]:
        scores = results[:, 0]
        documents = self._documents
        ranked = (
            {"index": index, "relevance_score": float(scores[index])}
            | ({} if self.return_documents is False else {"document": {"text": documents[index]}})
            for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        )
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": ranked}
