"""A WebGPU compute runtime: language models on any vendor's GPU, in WGSL that you can read."""

from math import e, inf, nan, pi

from gpuffn import nn, optim, random
from gpuffn.engine.completion import Completion
from gpuffn.engine.encoder import Encoder
from gpuffn.engine.loading import estimate_memory, load, load_tokenizer
from gpuffn.engine.model import Model
from gpuffn.engine.plan import MemoryEstimate
from gpuffn.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    Error,
    FileError,
    IndexingError,
    MissingFileError,
    NumericalError,
    OutOfMemoryError,
    ShaderError,
    StateError,
    UnsupportedError,
)
from gpuffn.formats.convert import dequantize, quantize
from gpuffn.kernels.rmsnorm import RMSNormStats
from gpuffn.ops.attention import attention
from gpuffn.ops.contractions import einsum, tensordot, vecdot
from gpuffn.ops.creation import (
    arange,
    asarray,
    astype,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros_like,
)
from gpuffn.ops.cumulative import cumsum, cumulative_prod, cumulative_sum, diff
from gpuffn.ops.custom import custom_function
from gpuffn.ops.dtypes import NamespaceInfo as __array_namespace_info__
from gpuffn.ops.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from gpuffn.ops.elementwise import (
    abs,
    clip,
    cos,
    exp,
    gelu,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    where,
)
from gpuffn.ops.explicit import (
    record_cross_entropy,
    record_fused_ffn,
    record_fused_ffn_backward,
    record_fused_ffn_from_rmsnorm_stats,
    record_gru_cell,
    record_linear,
    record_linear_backward,
    record_lstm_cell,
    record_mse_loss,
    record_rmsnorm,
    record_rmsnorm_backward,
    record_rmsnorm_stats,
    record_rnn_cell,
    record_rprop_step,
    record_threefry2x32,
    run_cross_entropy,
    run_fused_ffn,
    run_fused_ffn_backward,
    run_fused_ffn_from_rmsnorm_stats,
    run_gru_cell,
    run_linear,
    run_linear_backward,
    run_lstm_cell,
    run_mse_loss,
    run_rmsnorm,
    run_rmsnorm_backward,
    run_rmsnorm_stats,
    run_rnn_cell,
    run_rprop_step,
    run_threefry2x32,
)
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.indexing import embedding
from gpuffn.ops.linear import fused_ffn, linear
from gpuffn.ops.losses import cross_entropy
from gpuffn.ops.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    pad,
    permute_dims,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    swapaxes,
    tile,
    unstack,
)
from gpuffn.ops.matmul import matmul, matrix_transpose
from gpuffn.ops.norms import layer_norm, log_softmax, rms_norm, softmax
from gpuffn.ops.reductions import all, any, count_nonzero, max, mean, min, prod, std, sum, var
from gpuffn.ops.rope import rope
from gpuffn.ops.searching import argmax, argmin, nonzero, searchsorted
from gpuffn.ops.selection import take, take_along_axis
from gpuffn.ops.sets import isin, unique_all, unique_counts, unique_inverse, unique_values
from gpuffn.ops.shapes import concat, stack
from gpuffn.ops.sorting import argsort, sort, topk
from gpuffn.runtime.adapter_cache import version as _version
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import adapters
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device, default_device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel
from gpuffn.runtime.operators import API_VERSIONS as _API_VERSIONS
from gpuffn.runtime.profiling import format_profile_report
from gpuffn.runtime.recorder import CommandRecorder, create_command_recorder, create_profiling_recorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import WeightBuffer, weight, weight_from_blocks
from gpuffn.savings import FusedFFNSavings, calculate_fused_ffn_savings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import ToolCall
from gpuffn.training.finetune import finetune

__array_api_version__ = _API_VERSIONS[-1]
bool = "bool"
int32 = "i32"
uint32 = "u32"
float32 = "f32"
float16 = "f16"
bfloat16 = "bf16"
newaxis = None

__all__ = [
    "AdapterInfo",
    "ArgumentError",
    "ArgumentTypeError",
    "CommandRecorder",
    "Completion",
    "Device",
    "DeviceError",
    "Encoder",
    "Error",
    "FileError",
    "FusedFFNSavings",
    "Graph",
    "IndexingError",
    "Kernel",
    "MemoryEstimate",
    "MissingFileError",
    "Model",
    "NumericalError",
    "OutOfMemoryError",
    "RMSNormStats",
    "Read",
    "ShaderError",
    "StateError",
    "Tensor",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
    "WeightBuffer",
    "Weights",
    "Write",
    "__array_namespace_info__",
    "abs",
    "adapters",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "astype",
    "attention",
    "bfloat16",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "calculate_fused_ffn_savings",
    "can_cast",
    "clip",
    "concat",
    "cos",
    "count_nonzero",
    "create_command_recorder",
    "create_profiling_recorder",
    "cross_entropy",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "custom_function",
    "default_device",
    "dequantize",
    "diff",
    "e",
    "einsum",
    "embedding",
    "empty",
    "empty_like",
    "estimate_memory",
    "exp",
    "expand_dims",
    "eye",
    "finetune",
    "finfo",
    "flip",
    "float16",
    "float32",
    "format_profile_report",
    "from_dlpack",
    "full",
    "full_like",
    "fused_ffn",
    "gelu",
    "iinfo",
    "inf",
    "int32",
    "isdtype",
    "isin",
    "layer_norm",
    "linear",
    "linspace",
    "load",
    "load_tokenizer",
    "log",
    "log_softmax",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "nan",
    "newaxis",
    "nn",
    "nonzero",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permute_dims",
    "pi",
    "prod",
    "quantize",
    "random",
    "record_cross_entropy",
    "record_fused_ffn",
    "record_fused_ffn_backward",
    "record_fused_ffn_from_rmsnorm_stats",
    "record_gru_cell",
    "record_linear",
    "record_linear_backward",
    "record_lstm_cell",
    "record_mse_loss",
    "record_rmsnorm",
    "record_rmsnorm_backward",
    "record_rmsnorm_stats",
    "record_rnn_cell",
    "record_rprop_step",
    "record_threefry2x32",
    "relu",
    "repeat",
    "reshape",
    "result_type",
    "rms_norm",
    "roll",
    "rope",
    "run_cross_entropy",
    "run_fused_ffn",
    "run_fused_ffn_backward",
    "run_fused_ffn_from_rmsnorm_stats",
    "run_gru_cell",
    "run_linear",
    "run_linear_backward",
    "run_lstm_cell",
    "run_mse_loss",
    "run_rmsnorm",
    "run_rmsnorm_backward",
    "run_rmsnorm_stats",
    "run_rnn_cell",
    "run_rprop_step",
    "run_threefry2x32",
    "searchsorted",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tanh",
    "tensor",
    "tensordot",
    "tile",
    "topk",
    "tril",
    "triu",
    "uint32",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "value_and_grad",
    "var",
    "vecdot",
    "weight",
    "weight_from_blocks",
    "where",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> str:
    if name == "__version__":  # reading it takes a search of the installed packages
        return _version()
    raise AttributeError(f"module 'gpuffn' has no attribute {name!r}")
