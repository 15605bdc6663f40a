"""A low-rank term beside a linear layer, for training and for decoding."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentTypeError
from gpuffn.kernels.lora import Factors
from gpuffn.kernels.lora import Part as Part
from gpuffn.kernels.lora_bank import Bank
from gpuffn.kernels.lora_tiles import Tiles
from gpuffn.kernels.operands import Operand
from gpuffn.nn.dropout import Dropout
from gpuffn.nn.layer import FeedForward, Initializer
from gpuffn.nn.linear import FFN, Linear
from gpuffn.nn.module import Parameter
from gpuffn.nn.norms import Norm, folded
from gpuffn.nn.placeholders import constant
from gpuffn.ops.lora import Term, chosen_low_rank, frozen_low_rank, trained_low_rank
from gpuffn.runtime.current import with_value
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")
_tiles: ContextVar[Tiles] = ContextVar("tiles")


def with_tiles(tiles: Tiles | None, work: Callable[[], T]) -> T:
    """Call `work`, in which `tiles` say which slot of a bank each token has. So no family needs to pass them on."""
    return work() if tiles is None else with_value(_tiles, tiles, work)


def _output_count(layer: Linear | FFN) -> int:
    return 2 * layer.gate_proj.out_features if isinstance(layer, FFN) else layer.out_features


class LoRA(FeedForward):
    """base_layer(x) + dropout(x) · lora_Aᵀ · lora_Bᵀ · alpha / rank. It takes the options of a `Linear`, and fuses them.

    As in PEFT, `lora_A` starts random and `lora_B` as zeros. The base layer's weight may be packed. If it is not, it is
    among the `parameters` too.
    """

    keeps_floats = True
    base_layer: Linear | FFN
    """Only a `frozen` or a `banked` LoRA may be around an FFN."""
    _terms: Sequence[Term] | None = None
    _frozen: Factors | Bank | None = None

    def __init__(
        self,
        base_layer: Linear,
        rank: int = 8,
        alpha: float = 16.0,
        dropout: float = 0.0,
        *,
        key: ArrayLike | None = None,
    ) -> None:
        if not isinstance(base_layer, Linear):
            raise ArgumentTypeError(f"base_layer must be an nn.Linear, got {base_layer!r:.60}")
        self._wrap(base_layer)
        self.scale = checks.real("alpha", alpha) / checks.integer("rank", rank)
        initial = Initializer(key, self.device)
        self.lora_A = initial.uniform((rank, base_layer.in_features), base_layer.in_features)
        self.lora_B = Parameter(constant(0.0, base_layer.out_features, rank), device=self.device)
        self.dropout = Dropout(dropout, key=initial.key(), device=self.device)
        self.train(base_layer.training)

    def _wrap(self, base_layer: Linear | FFN) -> None:
        super().__init__(base_layer.device)
        self.base_layer = base_layer
        self.training = base_layer.training

    @classmethod
    def of_terms(cls, base_layer: Linear, terms: Sequence[Term]) -> Self:
        """A layer that trains factors which its caller keeps, one pair for each of the base's projections."""
        layer = cls.__new__(cls)
        layer._wrap(base_layer)
        layer._terms = terms
        return layer

    @classmethod
    def frozen(cls, base_layer: Linear | FFN, parts: Sequence[Part]) -> Self:
        """A layer whose factors are joined on the device, so that a decode step adds them all in one dispatch.

        Each part is an a, a scaled b, and the output that each row of b is added to. The outputs of an FFN are those of
        its gate and its up projection, in turns.
        """
        layer = cls.__new__(cls)
        layer._wrap(base_layer)
        layer._frozen = Factors.joined(base_layer.device, _output_count(base_layer), parts)
        return layer

    @classmethod
    def banked(cls, base_layer: Linear | FFN, slots: Sequence[Sequence[Part]]) -> Self:
        """A `frozen` layer with the parts of several LoRAs, each in a slot. It is called within `with_tiles`."""
        layer = cls.__new__(cls)
        layer._wrap(base_layer)
        layer._frozen = Bank.joined(base_layer.device, _output_count(base_layer), slots)
        return layer

    def _own_terms(self) -> Sequence[Term]:
        if self._terms is not None:
            return self._terms
        columns = range(self.base_layer.out_features)
        return [Term(self.lora_A, self.lora_B, self.scale, columns, self.dropout)]

    def _forward(self, x: Tensor, norm: Norm | None, options: dict[str, Any]) -> Tensor:
        base = self.base_layer
        bias = options.pop("bias", None if isinstance(base, FFN) else base.bias)
        if not x.size:
            return base(x, norm=norm, **options)
        if self._frozen is not None:
            x, rms_norm = folded(x, norm)
            rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
            if isinstance(self._frozen, Bank):
                added = chosen_low_rank(rows, self._frozen, _tiles.get(), rms_norm, bias)
            else:
                added = frozen_low_rank(rows, self._frozen, rms_norm, bias)
            columns = (-1, 2) if isinstance(base, FFN) else (-1,)
            return base(x, norm=rms_norm, bias=added.reshape(*x.shape[:-1], *columns), **options)
        # The factors' gradients need the normed input, so the norm is not folded.
        x = norm(x) if norm else x
        checks.same_shape("the last axis of input", x.shape[-1:], (base.in_features,))
        rows = x if x.ndim == 2 else x.reshape(-1, base.in_features)
        added = trained_low_rank(rows, self._own_terms(), base.out_features, base.label)
        if x.ndim != 2:
            added = added.reshape(*x.shape[:-1], base.out_features)
        return base(x, bias=added if bias is None else added + bias, **options)

    def __call__(
        self, input: Operand, *, norm: Norm | None = None, recorder: CommandRecorder | None = None, **options: Any
    ) -> Tensor:
        return self._apply(input, recorder, lambda x: self._forward(x, norm, options))
