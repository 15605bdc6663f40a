"""What the engine needs of a language model, and what `embed` and `rerank` need of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from gpuffn import nn
from gpuffn.errors import ArgumentTypeError
from gpuffn.io.gguf_table import TensorOrders
from gpuffn.nn.cache import RECURRENT, cache_specs
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor

M = TypeVar("M", bound=nn.Module)


def modules_of(model: nn.Module, kind: type[M]) -> Iterator[M]:
    return (module for _, module in model.named_modules() if isinstance(module, kind))


class Decoder(nn.Module, ABC):
    """A language model. A subclass is built from a config, sets the next four attributes, and writes `__call__`."""

    layers: Sequence[nn.Module]
    """Each is called as `layer(x, batch)`, with any further arguments by keyword, and returns the next x."""
    norm: nn.Module
    """It comes between the last layer and the head."""
    lm_head: nn.Linear
    max_positions: int
    """The longest sequence that it was trained on."""

    ignored: Collection[str] = ()
    """The names of modules that a checkpoint may have, and that the model never runs."""
    stored_orders: TensorOrders | None = None
    """It is set where the weights came in the `orders` of a GGUF table."""
    generates = True

    @abstractmethod
    def __call__(self, batch: nn.Batch) -> Tensor:
        """The last layer's output, [tokens, hidden size]."""

    def logits(self, x: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        """The scores of the next token, for some rows of the last layer's output."""
        return self.lm_head(x, norm=self.norm, output_buffer=output_buffer)

    def require_attributes(self) -> None:
        missing = [name for name in ("layers", "norm", "lm_head", "max_positions") if not hasattr(self, name)]
        if missing:
            raise ArgumentTypeError(f"{type(self).__name__} must set the attributes {', '.join(missing)}")

    def hidden_states(self, batch: nn.PackedBatch) -> Tensor:
        """The last layer's output after the norm, which an embedding model pools."""
        normed: Tensor = self.norm(self(batch))
        return normed

    @property
    def _head(self) -> nn.Linear:
        return next(modules_of(self.lm_head, nn.Linear))  # A LoRA may be around it.

    @property
    def device(self) -> Device:
        return self._head.device

    @property
    def precision(self) -> str:
        return self._head.precision

    @property
    def hidden_size(self) -> int:
        return self._head.in_features

    @property
    def vocabulary(self) -> int:
        return self._head.out_features

    @property
    def has_rope(self) -> bool:
        """Without RoPE, a model has no meaning for positions past its own."""
        return any(layer.has_rope for layer in modules_of(self, nn.PagedAttention))

    @property
    def sees_images_whole(self) -> bool:
        """In some layer an image's tokens attend to later ones, so one step must compute them all."""
        return any(layer.sees_images_whole for layer in modules_of(self, nn.PagedAttention))

    @property
    def has_grid_positions(self) -> bool:
        """RoPE turns an image's tokens by their rows and columns."""
        return any(layer.rope.sections for layer in modules_of(self, nn.PagedAttention))

    @property
    def is_recurrent(self) -> bool:
        """Recurrent layers cannot be wound back, and cannot run on a packed batch."""
        return any(spec.group == RECURRENT for spec in cache_specs(self))

    @property
    def longest_packed(self) -> int:
        """The most tokens in one sequence of a packed batch, which has only LongRoPE's short factors."""
        return min([self.max_positions, *(spec.long_after for spec in cache_specs(self) if spec.long_after)])


class TextEncoder(nn.Module, ABC):
    """A model that reads whole texts. A subclass is built from a config, sets these sizes, and writes `__call__`."""

    hidden_size: int
    vocabulary: int
    max_positions: int
    type_count = 1
    """The number of token types, which tell the texts of a pair apart."""
    generates = False

    @abstractmethod
    def __call__(self, batch: nn.PackedBatch) -> Tensor:
        """The last layer's output, [tokens, hidden size]."""
