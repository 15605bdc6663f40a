"""The public tensor API, each op beside its gradient."""

from gpuffn.ops import elementwise, indexing, matmul, reductions, shapes
from gpuffn.runtime.operators import ops as _operators

for _module, _names in [
    (elementwise, "add subtract multiply divide power negative abs less less_equal equal not_equal astype detach"),
    (shapes, "reshape transpose"),
    (indexing, "index"),
    (reductions, "sum mean max min argmax"),
    (matmul, "matmul"),
]:
    vars(_operators).update({name: getattr(_module, name) for name in _names.split()})
