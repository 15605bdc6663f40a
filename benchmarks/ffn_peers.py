"""Other engines' gate and up projections with SiLU and the product. Each is checked for its result and its adapter."""

import importlib.util
import os
from pathlib import Path

import numpy as np

from gpuffn.verify import references
from gpuffn.verify.case import Case, require_close

CHAIN = 4
"""Products in one timed call, each with its own weights, as gpuffn rotates among its own."""


class UnavailableError(Exception):
    pass


def require(package):
    if not importlib.util.find_spec(package):
        raise UnavailableError(f"{package} is not installed")


def require_one_vulkan_adapter(adapters):
    """Neither Dawn-based peer names its adapter, so there must be only one that it could have taken."""
    if len({info.name for info in adapters if info.backend != "OpenGL"}) != 1:
        raise UnavailableError("there are several adapters: choose one with VK_ICD_FILENAMES")


def webgpu_session(model, allows_cpu_nodes=False):
    """With `allows_cpu_nodes`, it may keep an exported model's arithmetic on shapes on the CPU, as it does by default."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if allows_cpu_nodes else "1")
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, ["WebGpuExecutionProvider"], enable_fallback=False)
    except Exception as error:
        raise UnavailableError(f"its WebGPU provider does not start here: {str(error)[:80]}") from error
    if session.get_providers()[0] != "WebGpuExecutionProvider":
        raise UnavailableError("it fell back to the CPU")
    return session


def onnx_runtime(hidden, intermediate):
    """MatMulNBits with 4 bits and blocks of 32, in f32. Gives a function from the batch size to the work."""
    require("onnxruntime")
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, stored, last = np.random.default_rng(0), [], [], []
    for name in (f"{kind}{index}" for index in range(CHAIN) for kind in ("gate", "up")):
        quants = rng.integers(0, 256, (intermediate, hidden // 32, 16), np.uint8)
        scales = (rng.uniform(0.1, 0.3, (intermediate, hidden // 32)) * hidden**-0.5).astype(np.float32)
        stored += [numpy_helper.from_array(quants, f"{name}.q"), numpy_helper.from_array(scales.ravel(), f"{name}.s")]
        sizes = {"K": hidden, "N": intermediate, "bits": 4, "block_size": 32}
        nodes.append(
            helper.make_node("MatMulNBits", ["x", f"{name}.q", f"{name}.s"], [name], domain="com.microsoft", **sizes)
        )
        last = [*last[-1:], (quants, scales)]
    for i in range(CHAIN):
        nodes.append(helper.make_node("QuickGelu", [f"gate{i}"], [f"silu{i}"], domain="com.microsoft", alpha=1.0))
        nodes.append(helper.make_node("Mul", [f"silu{i}", f"up{i}"], [f"y{i}"]))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (["x"], [f"y{i}" for i in range(CHAIN)])
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "ffn", *ends, stored), opset_imports=opsets, ir_version=10)
    session = webgpu_session(model.SerializeToString())
    gate, up = (
        ((np.stack([q & 15, q >> 4], -1).reshape(*s.shape, 32) - np.float32(8)) * s[..., None]).reshape(-1, hidden)
        for q, s in last
    )

    def work(batch):
        x = rng.normal(size=(batch, hidden)).astype(np.float32)
        require_close(session.run(None, {"x": x})[-1], references.silu(x @ gate.T) * (x @ up.T), 1e-3)
        return Case(lambda: session.run(None, {"x": x}), 0, CHAIN)

    return work


def tinygrad(product):
    """Its own Q4_K decoder, fused into its products by its compiler, on gpuffn's weights."""
    require("tinygrad")
    require("pydawn")
    library = Path(importlib.util.find_spec("pydawn").origin).parent / "lib" / f"libwebgpu_dawn_{os.uname().machine}.so"
    os.environ.update(DEV="WEBGPU", WEBGPU_PATH=str(library))
    import tinygrad as tiny
    from tinygrad.llm.gguf import ggml_data_to_tensor

    assert tiny.Device.DEFAULT == "WEBGPU"
    rows, hidden = product.matrices[0].shape
    copies = [
        [tiny.Tensor(matrix.read(0, rows).ravel()).realize() for matrix in product.matrices] for _ in range(CHAIN)
    ]

    def work(batch):
        @tiny.TinyJit
        def run(x):
            pairs = [
                [ggml_data_to_tensor(each, rows * hidden, 12).reshape(rows, hidden) for each in pair] for pair in copies
            ]
            return [((x @ gate.T).silu() * (x @ up.T)).realize() for gate, up in pairs]

        values = np.random.default_rng(0).normal(size=(batch, hidden)).astype(np.float32)
        x = tiny.Tensor(values).realize()
        for _ in range(2):  # the second call is the one that is captured
            require_close(run(x)[-1].numpy(), product.expected(values), 1e-3)
        return Case(lambda: run(x)[-1].numpy(), 0, CHAIN)

    return work


def require_cuda(adapter):
    require("torch")
    import torch

    if not torch.cuda.is_available():
        raise UnavailableError("there is no CUDA device")
    if torch.cuda.get_device_name() not in adapter.name:
        raise UnavailableError(f"it is on {torch.cuda.get_device_name()}")
    return torch


def pytorch(adapter, hidden, intermediate, dtype):
    """Eager, on CUDA. bfloat16 runs on the matrix units, which WGSL cannot reach, and float32 does not."""
    torch = require_cuda(adapter)
    dtype, tolerance = getattr(torch, dtype), 1e-4 if dtype == "float32" else 3e-2
    weights = torch.randn(CHAIN, 2, intermediate, hidden, device="cuda", dtype=dtype) * hidden**-0.5

    def work(batch):
        x = torch.randn(batch, hidden, device="cuda", dtype=dtype)

        def run():
            return [torch.nn.functional.silu(x @ gate.T) * (x @ up.T) for gate, up in weights][-1]

        gate, up = ((x.double() @ each.double().T).cpu().numpy() for each in weights[-1])
        require_close(run().float().cpu().numpy(), references.silu(gate) * up, tolerance)
        return Case(run, 0, CHAIN, wait=torch.cuda.synchronize)

    return work
