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
from gpuffn.runtime.operators import ops as _operators

for _module, _names in [
    (elementwise, "add subtract multiply divide power negative abs less less_equal equal not_equal astype detach"),
    (shapes, "reshape transpose"),
    (selection, "index set_items"),
    (assignment, "assign update"),
    (creation, "asarray from_tensors"),
    (reductions, "sum prod mean var std max min all any"),
    (searching, "argmax argmin"),
    (cumulative, "cumsum"),
    (matmul, "matmul matrix_transpose"),
]:
    vars(_operators).update({name: getattr(_module, name) for name in _names.split()})
