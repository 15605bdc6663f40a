"""What every kind of batch gives a language model."""

from gpuffn.ops.indexing import embedding
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer


class Batch:
    """A `PackedBatch` or a `PagedBatch`. Each of its tokens is a row of a model's hidden states."""

    @property
    def ids(self) -> Tensor:
        """The tokens, as u32 [tokens]. An `Embedding` also takes the batch itself, which saves some dispatches."""
        raise NotImplementedError

    @property
    def positions(self) -> Tensor:
        """Each token's position in its own sequence, as u32 [tokens]."""
        raise NotImplementedError

    def with_images(self, embeddings: Tensor) -> Tensor:
        """Put a vision tower's output in place of the embeddings of the tokens that belong to images."""
        return embeddings

    def rows_of(self, table: WeightBuffer, scale: float) -> Tensor:
        """Each token's row of a packed table, times `scale`. It joins the open recorder."""
        return embedding(self.ids, table, scale=scale)
