"""Dropout."""

from gpuffn.kernels.operands import Operand
from gpuffn.kernels.threefry import as_key, record_draw, record_dropout
from gpuffn.ops.common import recorder, tensor_op
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import THREEFRY
from gpuffn.verify.proof import proving

_record_draw = proving(record_draw, THREEFRY)
_record_dropout = proving(record_dropout, THREEFRY)


@tensor_op
def dropout(x: Tensor, rate: float, key: Operand, layer: int = 0, advances: bool = False) -> Tensor:
    """x · bernoulli(fold_in(key, layer), 1 − rate) / (1 − rate). With `advances`, the key, a tensor, is then replaced."""
    given, own = as_key(key, x.device), recorder().empty(2, "u32")
    recorder().copy(given, own)  # the gradient needs this value, whatever becomes of the caller's
    if advances:
        recorder().copy(_record_draw(recorder(), "bits", own, 2), given)

    def masked(values: Tensor) -> Tensor:
        return _record_dropout(recorder(), recorder().contiguous(values), own, layer, rate)

    output = masked(x)
    track([x], [output], lambda grads, _: [masked(grads[0])])
    return output
