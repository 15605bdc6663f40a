"""A whole decoder: embedding, blocks, final norm and head."""

from collections.abc import Callable, Sequence

from gpuffn.errors import UnsupportedError
from gpuffn.io.settings import Settings
from gpuffn.kernels.matmul import Epilogue
from gpuffn.kernels.operands import MAX_CLASSES
from gpuffn.models.parts.layers import Norms, Projection, Step
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import Rope
from gpuffn.runtime.tensor import Tensor


class Decoder:
    def __init__(
        self,
        root: Loader,
        config: Settings,
        norms: Norms,
        blocks: Sequence[Callable[..., Tensor]],
        embedding_scale: float = 1.0,
    ) -> None:
        self.blocks, self._embedding_scale, self._loading = blocks, embedding_scale, root.loading
        self.device, self.stateful = root.loading.device, root.loading.stateful
        self.precision = root.loading.precision
        self.max_positions = config.integer("max_position_embeddings")
        self.long_after = next((part.long_after for part in self.stateful if isinstance(part, Rope)), None)

        # A stored head outranks the flag, unless it is a copy.
        is_tied = config.get("tie_word_embeddings") and (
            not root.has("lm_head.weight") or root.are_equal("embed_tokens.weight", "lm_head.weight")
        )
        self._embedding = head = root.matrix("embed_tokens", None, norms.hidden_size, is_table=True, is_head=is_tied)
        self.vocabulary = head.shape[0]
        if self.vocabulary > (limit := min(MAX_CLASSES, self.device.span_bytes // 4)):
            raise UnsupportedError(
                f"{config.origin}: a vocabulary of {self.vocabulary:,} is over the limit of {limit:,}"
            )
        if not is_tied:
            head = root.matrix("lm_head", *head.shape, is_table=True, is_head=True)
        softcap = config.real("final_logit_softcapping", 0, zero=True)
        self.head = Projection("head", [head], norms(root, "norm"), Epilogue(limit=softcap, soft_limit=bool(softcap)))

    @property
    def max_step_tokens(self) -> int:
        """The most tokens whose activations each fit a binding. Q, K and V together are under three widest rows."""
        return max(1, self.device.span_bytes // (4 * 3 * self._loading.widest))

    @property
    def max_sequences(self) -> int:
        """In one decode step. The sampler binds a bit for each token of the vocabulary, for every sequence."""
        return min(self.max_step_tokens, self.device.span_bytes // (self.vocabulary // 8 + 4))

    def embed(self, step: Step) -> Tensor:
        return step.embed(self._embedding, self._embedding_scale)

    def __call__(self, step: Step) -> Tensor:
        """The last block's output, which `head` turns into logits."""
        x = self.embed(step)
        for block in self.blocks:
            x = block(step, x)
        return x
