"""A tensor's dtype."""

from typing import Self


class DType(str):
    """It is the text of its short name, such as "f32", and also equals its long one, such as "float32"."""

    __slots__ = ("is_float", "itemsize", "long_name", "stored_as")
    is_float: bool
    itemsize: int
    """The bytes that a tensor stores for each element."""
    long_name: str
    stored_as: str
    """The short name of the dtype that a tensor gets when this one is asked for."""

    def __new__(cls, name: str, long_name: str, stored_as: str | None = None) -> Self:
        dtype = super().__new__(cls, name)
        dtype.long_name = long_name
        dtype.stored_as = stored_as or name
        dtype.is_float = "float" in long_name
        dtype.itemsize = 2 if long_name.endswith("16") else 4
        return dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and (str.__eq__(self, other) or str.__eq__(self.long_name, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, str]]:
        return type(self), (self[:], self.long_name, self.stored_as)


BOOL = DType("bool", "bool")
INT32 = DType("i32", "int32")
UINT32 = DType("u32", "uint32")
FLOAT32 = DType("f32", "float32")
FLOAT16 = DType("f16", "float16")
BFLOAT16 = DType("bf16", "bfloat16")
BY_NAME: dict[str, DType] = {each: each for each in (BOOL, INT32, UINT32, FLOAT32, FLOAT16, BFLOAT16)}
# No tensor has these two. Libraries such as scikit-learn ask for them by name, and get 32 bits, as they do from JAX.
INT64 = DType("i64", "int64", "i32")
FLOAT64 = DType("f64", "float64", "f32")
