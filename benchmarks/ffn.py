"""The Q4_K fused FFN beside its peers, beside our own separate kernels, and against the adapter's ceilings."""

import gpuffn as gf
from benchmarks import ffn_peers
from benchmarks.report import Report
from gpuffn.bench import products
from gpuffn.bench.ceilings import measure_ceilings
from gpuffn.bench.timing import seconds_each
from gpuffn.formats.table import FORMATS
from gpuffn.verify.products import TOLERANCES


def peers(report, product, hidden, intermediate, first):
    makers = {"ONNX Runtime WebGPU": lambda: ffn_peers.onnx_runtime(hidden, intermediate)}
    makers |= {"tinygrad": lambda: ffn_peers.tinygrad(product)} if first else {}
    on_cuda = {
        "PyTorch bf16": lambda: ffn_peers.pytorch(report.info, hidden, intermediate, "bfloat16"),
        "PyTorch f32": lambda: ffn_peers.pytorch(report.info, hidden, intermediate, "float32"),
    }
    found = {}
    for name, make in (makers | on_cuda).items():
        try:
            if name in makers:
                ffn_peers.require_one_vulkan_adapter(gf.adapters())
            found[name] = make()
        except ffn_peers.UnavailableError as reason:
            if first:
                report.skip(name, reason)
    return found


def shape(report, ceilings, hidden, intermediate, batches, first):
    device, software = gf.default_device(), report.info.is_software
    product = products.Product(device, "q4_k", hidden, intermediate)
    others = peers(report, product, hidden, intermediate, first)
    for batch in batches:
        cases = {
            "gpuffn": product.case(batch, products.fused()),
            "gpuffn, separate": product.case(batch, products.separate),
        }
        if device.capabilities.packed_dot and batch > 16:
            cases["gpuffn, fast"] = product.case(batch, products.fused(precision="fast"), TOLERANCES["int8"])
        compared = {
            name: work
            for name, work in others.items()
            if (batch in (1, 32, 64) or not software) and (batch == 1 or name != "tinygrad")
        }
        cases |= {name: work(batch) for name, work in compared.items()}
        seconds, title = seconds_each(cases, 10 if software else 0.5), f"{hidden} × {intermediate}, B = {batch}"
        ours = seconds["gpuffn"]
        targets = {"gpuffn, separate": 1}
        targets |= (
            {"ONNX Runtime WebGPU": 4 if batch == 1 else 1.2}
            if software
            else {"PyTorch bf16": 1.5 if batch == 1 else None}
        )
        for name, each in seconds.items():
            report.add(f"{title}: {name}", 1e3 * each, "ms")
            if name != "gpuffn":
                report.add(f"{title}: speed over {name}", each / ours, "×", targets.get(name))
        if batch == 1:
            share = cases["gpuffn"].nbytes / ours / ceilings.read_bytes_per_second
            report.add(f"{title}: of the read bandwidth", 100 * share, "%", None if software else 50)
        if batch == batches[-1]:
            share = cases["gpuffn"].multiply_adds / ours / ceilings.multiply_adds_per_second
            report.add(f"{title}: of the multiply-add rate", 100 * share, "%", None if software else 40)


def dtypes(report, hidden, rows):
    names = [name for name, format in FORMATS.items() if not format.is_float] + ["f16"]
    device = gf.default_device()
    seconds = seconds_each(
        {name: products.Product(device, name, hidden, rows).case(1, products.fused()) for name in names}, 4
    )
    for name, each in seconds.items():
        report.add(
            f"B = 1, {name}: time a weight over q4_k's",
            each / seconds["q4_k"],
            "×",
            at_most=None if name == "f16" else 2,
        )


def main():
    report = Report("ffn")
    ceilings = measure_ceilings(gf.default_device())
    report.add("read bandwidth", ceilings.read_bytes_per_second / 1e9, "GB/s")
    report.add("multiply-add rate", 2 * ceilings.multiply_adds_per_second / 1e9, "GFLOP/s")
    shapes = {(4096, 14336): (1, 2, 4, 8, 32, 128, 512)}
    if report.info.is_software:
        shapes = {(2048, 8192): (1, 2, 4, 8, 32, 64), (1024, 3072): (1, 32), (4096, 11008): (1, 32)}
    for index, (sizes, batches) in enumerate(shapes.items()):
        shape(report, ceilings, *sizes, batches, first=index == 0)
    dtypes(report, *next(iter(shapes)))


if __name__ == "__main__":
    main()
