"""A WebGPU compute runtime: language models on any vendor's GPU, in WGSL that you can read."""

from gpuffn import nn, optim, random
from gpuffn.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    Error,
    FileError,
    MissingFileError,
    NumericalError,
    OutOfMemoryError,
    ShaderError,
    StateError,
    UnsupportedError,
)
from gpuffn.formats.convert import dequantize, quantize
from gpuffn.engine.generation import Completion
from gpuffn.engine.model import Model, load, load_tokenizer
from gpuffn.engine.plan import MemoryEstimate, estimate_memory
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.kernels.ffn import (
    record_fused_ffn,
    record_fused_ffn_backward,
    record_fused_ffn_from_rmsnorm_stats,
    run_fused_ffn,
    run_fused_ffn_backward,
    run_fused_ffn_from_rmsnorm_stats,
)
from gpuffn.kernels.linear import record_linear, record_linear_backward, run_linear, run_linear_backward
from gpuffn.kernels.losses import record_cross_entropy, record_mse_loss, run_cross_entropy, run_mse_loss
from gpuffn.kernels.rmsnorm import (
    RMSNormStats,
    record_rmsnorm,
    record_rmsnorm_backward,
    record_rmsnorm_stats,
    run_rmsnorm,
    run_rmsnorm_backward,
    run_rmsnorm_stats,
)
from gpuffn.kernels.rnn.cells import (
    record_gru_cell,
    record_lstm_cell,
    record_rnn_cell,
    run_gru_cell,
    run_lstm_cell,
    run_rnn_cell,
)
from gpuffn.kernels.rprop import record_rprop_step, run_rprop_step
from gpuffn.kernels.threefry import record_threefry2x32, run_threefry2x32
from gpuffn.runtime.adapter_cache import version as _version
from gpuffn.runtime.adapters import AdapterInfo, adapters
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device, default_device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel
from gpuffn.runtime.profiling import format_profile_report
from gpuffn.runtime.recorder import CommandRecorder, create_command_recorder, create_profiling_recorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import WeightBuffer, weight, weight_from_blocks
from gpuffn.savings import FusedFFNSavings, calculate_fused_ffn_savings

__all__ = [
    "AdapterInfo",
    "ArgumentError",
    "ArgumentTypeError",
    "CommandRecorder",
    "Completion",
    "Device",
    "DeviceError",
    "Error",
    "FileError",
    "FusedFFNSavings",
    "Graph",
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
    "UnsupportedError",
    "WeightBuffer",
    "Weights",
    "Write",
    "adapters",
    "calculate_fused_ffn_savings",
    "create_command_recorder",
    "create_profiling_recorder",
    "default_device",
    "dequantize",
    "estimate_memory",
    "format_profile_report",
    "load",
    "load_tokenizer",
    "nn",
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
    "tensor",
    "weight",
    "weight_from_blocks",
    "zeros",
]


def __getattr__(name: str) -> str:
    if name == "__version__":  # reading it takes a search of the installed packages
        return _version()
    raise AttributeError(f"module 'gpuffn' has no attribute {name!r}")
