"""A WebGPU compute runtime: language models on any vendor's GPU, in WGSL that you can read."""

from gpuffn.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    Error,
    FileError,
    MissingFileError,
    OutOfMemoryError,
    ShaderError,
    StateError,
    UnsupportedError,
)
from gpuffn.formats.convert import dequantize, quantize
from gpuffn.ops.ffn import (
    record_fused_ffn,
    record_fused_ffn_from_rmsnorm_stats,
    run_fused_ffn,
    run_fused_ffn_from_rmsnorm_stats,
)
from gpuffn.ops.linear import record_linear, run_linear
from gpuffn.ops.rmsnorm import RMSNormStats, record_rmsnorm, record_rmsnorm_stats, run_rmsnorm, run_rmsnorm_stats
from gpuffn.runtime.adapters import AdapterInfo, adapters
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device, default_device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.kernel import Kernel
from gpuffn.runtime.profiling import format_profile_report
from gpuffn.runtime.recorder import CommandRecorder, create_command_recorder, create_profiling_recorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import WeightBuffer, weight, weight_from_blocks
