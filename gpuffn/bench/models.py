"""Whole models with random packed weights, in the shapes of real ones."""

import functools
import statistics
from dataclasses import dataclass

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import MissingFileError
from gpuffn.formats import convert
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.tensors import StoredTensor
from gpuffn.kernels.fast_schedules import PRECISE_TOKENS
from gpuffn.llm.model import Model
from gpuffn.models.registry import FAMILIES
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.verify import references
from gpuffn.verify.case import require_close
from gpuffn.verify.weights import random_matrix

_THETA = 5e5


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Those of a layer."""
        kv = self.hidden // self.heads * self.kv_heads
        attention = {"q": self.hidden, "k": kv, "v": kv, "o": self.hidden}
        return {f"self_attn.{name}_proj": (rows, self.hidden) for name, rows in attention.items()} | {
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    @property
    def token_weights(self) -> int:
        """The weights that one decoded token reads."""
        return (
            self.layers * sum(rows * columns for rows, columns in self.matrices.values())
            + self.vocabulary * self.hidden
        )


SHAPES = {
    "Llama 3.2 1B": Shape(2048, 8192, 16, 32, 8, 128_256, True),
    "Llama 3.1 8B": Shape(4096, 14336, 32, 32, 8, 128_256, False),
}


class RandomLlama(Checkpoint):
    """Q4_K layers and a Q6_K vocabulary. The layers have the same values, each in its own memory.

    With `mixed`, V and the down projection are Q6_K too, as in half the layers of llama.cpp's Q4_K_M.
    """

    families = FAMILIES
    model_type = "llama"
    generation = Settings("random", {"eos_token_id": []})

    def __init__(self, name: str, shape: Shape, mixed: bool = False) -> None:
        self.name, self.shape, rng = name, shape, np.random.default_rng(0)
        finer = ("self_attn.v_proj", "mlp.down_proj") if mixed else ()
        self._layer = {
            key: random_matrix("q6_k" if key in finer else "q4_k", *size, rng) for key, size in shape.matrices.items()
        }
        self._table = random_matrix("q6_k", shape.vocabulary, shape.hidden, rng)

    @property
    def settings(self) -> Settings:
        shape = self.shape
        sizes = {"hidden_size": shape.hidden, "num_hidden_layers": shape.layers, "max_position_embeddings": 1 << 17}
        heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
        return Settings(self.name, sizes | heads | {"rope_theta": _THETA, "tie_word_embeddings": shape.tied})

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        layers = [f"layers.{index}." for index in range(self.shape.layers)]
        matrices = {layer + name: matrix for layer in layers for name, matrix in self._layer.items()}
        matrices |= dict.fromkeys(["embed_tokens"] if self.shape.tied else ["embed_tokens", "lm_head"], self._table)
        norms = [
            "norm",
            *(layer + name for layer in layers for name in ("input_layernorm", "post_attention_layernorm")),
        ]
        ones = np.ones(self.shape.hidden, np.float32)
        stored = [StoredTensor(f"{name}.weight", each.shape, each.dtype, each.read) for name, each in matrices.items()]
        stored += [StoredTensor(f"{name}.weight", ones.shape, "f32", lambda *_: ones.view(np.uint8)) for name in norms]
        return {each.name: each for each in stored}

    def fetch(self) -> None:
        pass

    def require_unchanged(self) -> None:
        pass

    def load_tokenizer(self) -> Tokenizer:
        raise MissingFileError(f"{self.name} has no tokenizer")

    def logits(self, ids: list[int]) -> Array:
        q, k, v, o, gate, up, down = (matrix.product for matrix in self._layer.values())
        size = self.shape.hidden // self.shape.heads
        rows = np.concatenate([self._table.read(index, index + 1) for index in ids])
        x = convert.decode_rows(rows, FORMATS[self._table.dtype], self.shape.hidden).astype(float)
        for _ in range(self.shape.layers):
            queries, keys, values = (each(references.normed(x)).reshape(len(ids), -1, size) for each in (q, k, v))
            positions = np.arange(len(keys))
            angles = positions[:, None] * _THETA ** (-np.arange(0, size, 2) / size)
            x = x + o(references.attention(queries, keys, values, angles, positions[-len(queries) :]))
            x = x + down(references.silu(gate(references.normed(x))) * up(references.normed(x)))
        return self._table.product(references.normed(x))


def check_model(model: Model, checkpoint: RandomLlama) -> None:
    seen: list[Array] = []
    ids = list(range(1, 19))
    model.generate(ids, max_tokens=1, logits_hook=lambda _, logits: seen.append(logits.copy()))
    expected = checkpoint.logits(ids)
    rounds_prompts = model.engine.runner.has_stages or model.device.capabilities.prefers_matrices
    if rounds_prompts:  # a short text whose logits are all read is not rounded
        require_close(model.logits(ids[:PRECISE_TOKENS]), expected[:PRECISE_TOKENS], 3e-3)
    require_close(seen[0], expected[-1], 0.1 if rounds_prompts else 3e-3)


def time_model(model: Model, prompt: int, decode: int, rounds: int = 3) -> tuple[float, float]:
    """Median tokens a second of prefill, and of the decoding that follows it."""
    model.generate([0] * prompt, max_tokens=2)  # compiles
    runs = [model.generate(range(100 + run, 100 + run + prompt), max_tokens=decode + 1).stats for run in range(rounds)]
    prefill = statistics.median(prompt / stats.prefill_seconds for stats in runs)
    return prefill, statistics.median(stats.decode_steps / stats.decode_seconds for stats in runs)
