"""The public tensor API, each op beside its gradient."""

from gpuffn.ops import (
    assignment,
    creation,
    cumulative,
    elementwise,
    matmul,
    reductions,
    searching,
    selection,
    shapes,
)
from gpuffn.runtime import tape, view_transfers
from gpuffn.runtime.operators import ops as _operators

for _module, _names in [
    (elementwise, "add subtract multiply divide floor_divide remainder pow positive negative abs astype detach"),
    (elementwise, "equal not_equal less less_equal greater greater_equal"),
    (elementwise, "bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift"),
    (shapes, "reshape transpose"),
    (tape, "track_upload"),
    (view_transfers, "write_view gather_view"),
    (selection, "index set_items"),
    (assignment, "assign update"),
    (creation, "asarray from_tensors"),
    (reductions, "sum prod mean var std max min all any"),
    (searching, "argmax argmin"),
    (cumulative, "cumsum"),
    (matmul, "matmul matrix_transpose"),
]:
    vars(_operators).update({name: getattr(_module, name) for name in _names.split()})
