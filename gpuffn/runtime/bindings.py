"""The kinds of buffer that a kernel declares, and how an operand is bound to each."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.runtime import binding_layout
from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.commands import Range
from gpuffn.runtime.recording import Recording
from gpuffn.runtime.tensor import DTYPES, FLOATS, as_tensor, require_device, require_tensor
from gpuffn.runtime.weight import PackedRows, Strided, as_matrix

_ACCEPTED_DTYPES = {"float": FLOATS, "u32": ("u32", "bool")}
"""The declared dtypes that accept tensors of more than one dtype."""


class Bound(NamedTuple):
    """An operand as one dispatch binds it. `params` has the values of its layout's generated parameters."""

    layout: BindingLayout
    range: Range
    params: tuple[int, ...]


@dataclass(frozen=True)
class Read:
    """A tensor that is only read, as `array<dtype>`. The dtype "float" takes any float, through `name_load(i)`.

    With `quads` it is an array of vec4, and `name_quad(q)` loads one.
    """

    dtype: str = "f32"
    quads: bool = False
    optional: bool = False
    writes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", checks.dtype("dtype", self.dtype, [*DTYPES, "float"]))

    def bind(self, name: str, value: object, recorder: Recording) -> Bound:
        dtypes = _ACCEPTED_DTYPES.get(self.dtype, (self.dtype,))
        if self.writes:
            tensor = require_tensor(name, value, recorder.device, *dtypes)
        else:
            tensor = as_tensor(name, value, recorder.device, *dtypes)
        # One value of a vec4 cannot be written safely, so a ragged result is bound as scalars.
        row_length = tensor.shape[-1] if tensor.shape else 1
        is_ragged_result = self.writes and row_length % 4 != 0
        quads = self.quads and tensor.start % 4 == 0 and not is_ragged_result
        bound, start = binding_layout.tensor_range(name, tensor, 16 if quads else 4)
        recorder.use(name, tensor, self.writes)
        stored = "u32" if tensor.dtype == "bool" else tensor.dtype
        return Bound(BindingLayout("tensor", stored, self.writes, quads), bound, (start,))


@dataclass(frozen=True)
class Write(Read):
    """A tensor that is written, and may be read. `name_store(i, value)` writes any float dtype.

    With `atomic` it is an array of `atomic<u32>` or `atomic<i32>`, for `atomicAdd(&name[i], 1)` and its kin.
    """

    atomic: bool = False
    writes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.atomic and self.dtype not in ("u32", "i32"):
            raise ArgumentError(f"an atomic binding must be of u32 or i32, as WGSL has no other, got {self.dtype}")
        if self.atomic and self.quads:
            raise ArgumentError("an atomic binding cannot have quads")

    def bind(self, name: str, value: object, recorder: Recording) -> Bound:
        bound = super().bind(name, value, recorder)
        return bound._replace(layout=bound.layout._replace(atomic=True)) if self.atomic else bound


@dataclass(frozen=True)
class Weights:
    """A matrix of any weight dtype, with its decoder. `name_quad(row, q)` gives columns 4q to 4q + 3."""

    optional: bool = False

    def bind(self, name: str, value: object, recorder: Recording) -> Bound:
        if not isinstance(value, PackedRows | Strided):
            matrix = as_matrix(name, value, recorder.device)
            if len(matrix.boundaries) > 1:
                raise ArgumentError(f"{name} must fit one binding, got a weight in {len(matrix.boundaries)} parts")
            value = matrix.rows(0, matrix.shape[0])
        if isinstance(value, Strided):
            bound, start = binding_layout.tensor_range(name, value.tensor, 4)
            recorder.use(name, value.tensor, False)
            layout = BindingLayout("strided", value.tensor.dtype, quads=value.in_quads)
            return Bound(layout, bound, (*value.shape, start, *value.strides))
        require_device(name, value.device, recorder.device)
        recorder.use(name, value, False)
        format = value.format
        storage = value.memory.storage
        stride = format.packed_row_bytes(value.columns) // 16
        start = format.grid_bytes // 16 + value.first * stride
        params = value.rows, value.columns, start, stride, format.packed_blocks(value.columns)
        whole = Range(storage, 0, storage.nbytes, value.memory.ref)
        return Bound(BindingLayout("packed", format.name, format=format), whole, params)


Binding = Read | Weights


def require_binding(name: str, binding: object) -> Binding:
    if not isinstance(binding, Binding):
        raise ArgumentTypeError(f"bindings[{name!r}] must be a Read, a Write or a Weights, got {binding!r}")
    return binding
