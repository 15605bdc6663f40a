"""The variants of the shaders behind `gf.attention` and `gf.rope`, as tests/test_shader_text.py composes them."""

from gpuffn.kernels.flash_attention import KERNELS
from gpuffn.kernels.rope import ROPE

VARIANTS = [
    *((kernel, {"kind": kind, "present": ["mask"], "half": True}) for kind, kernel in KERNELS.items()),
    *((kernel, {"kind": kind}) for kind, kernel in KERNELS.items() if kind != "grad_mask"),
    (ROPE, {}),
    (ROPE, {"half": True}),
]
