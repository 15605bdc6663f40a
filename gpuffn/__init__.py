"""A WebGPU compute runtime: language models on any vendor's GPU, in WGSL that you can read."""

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
from gpuffn.ops.custom import custom_function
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
from gpuffn.ops.matmul import matmul
from gpuffn.ops.norms import layer_norm, log_softmax, rms_norm, softmax
from gpuffn.ops.reductions import argmax, max, mean, min, sum, topk
from gpuffn.ops.rope import rope
from gpuffn.ops.shapes import arange, concat, ones, stack
from gpuffn.runtime.adapter_cache import version as _version
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import adapters
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device, default_device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel
from gpuffn.runtime.profiling import format_profile_report
from gpuffn.runtime.recorder import CommandRecorder, create_command_recorder, create_profiling_recorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import WeightBuffer, weight, weight_from_blocks
from gpuffn.savings import FusedFFNSavings, calculate_fused_ffn_savings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import ToolCall
from gpuffn.training.finetune import finetune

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
    "abs",
    "adapters",
    "arange",
    "argmax",
    "attention",
    "calculate_fused_ffn_savings",
    "clip",
    "concat",
    "cos",
    "create_command_recorder",
    "create_profiling_recorder",
    "cross_entropy",
    "custom_function",
    "default_device",
    "dequantize",
    "embedding",
    "estimate_memory",
    "exp",
    "finetune",
    "format_profile_report",
    "fused_ffn",
    "gelu",
    "layer_norm",
    "linear",
    "load",
    "load_tokenizer",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "ones",
    "optim",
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
    "rms_norm",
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
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "stack",
    "sum",
    "tanh",
    "tensor",
    "topk",
    "value_and_grad",
    "weight",
    "weight_from_blocks",
    "where",
    "zeros",
]


def __getattr__(name: str) -> str:
    if name == "__version__":  # reading it takes a search of the installed packages
        return _version()
    raise AttributeError(f"module 'gpuffn' has no attribute {name!r}")
