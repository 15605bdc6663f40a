"""gpuffn savings"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuffn.bench import products
from gpuffn.bench.timing import seconds_each
from gpuffn.cli import common
from gpuffn.cli.common import byte_size
from gpuffn.formats.table import get_format
from gpuffn.savings import calculate_fused_ffn_savings, layer_bytes, plot_savings


def savings(
    batch: Annotated[int, typer.Argument(metavar="B", help="Batch size.")],
    hidden: Annotated[int, typer.Argument(metavar="H", help="Hidden size.")],
    intermediate: Annotated[int, typer.Argument(metavar="I", help="Intermediate size.")],
    measure: Annotated[bool, typer.Option("--measure", help="Time fused beside separate on this adapter.")] = False,
    dtype: Annotated[str, typer.Option(help="The weights' dtype for --measure.")] = "q4_k",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the saving over the batch size.")] = None,
    adapter: common.Adapter = None,
    json: common.Json = False,
) -> None:
    """Show the memory traffic that fusing an FFN saves."""
    sizes = batch, hidden, intermediate
    activations = calculate_fused_ffn_savings(*sizes)
    dtypes = dict.fromkeys([get_format(dtype).name, "q4_k", "q6_k", "q8_0", "f16", "f32"])
    layers = [layer_bytes(*sizes, each) for each in dtypes]
    report: dict[str, Any] = asdict(activations) | {"with_weights": [asdict(layer) for layer in layers]}
    if plot:
        plot_savings(plot, *sizes)
        common.note(f"Wrote {plot}")
    if measure:
        device = common.open_device(adapter)
        product = products.Product(device, dtype, hidden, intermediate)
        forms = {"fused_ms": products.fused(), "separate_ms": products.separate}
        seconds = seconds_each({name: product.case(batch, record) for name, record in forms.items()})
        report["measured"] = {"adapter": device.info.name, "dtype": dtype} | {k: 1e3 * v for k, v in seconds.items()}
    if json:
        common.print_json(report)
        return

    print(f"Activation traffic: {activations.separate_bytes:,} bytes separate, {activations.fused_bytes:,} fused.")
    print(f"That saves {activations.savings_bytes:,} bytes, or {activations.savings_pct:.1f}%. It is not a speed-up,")
    print("since both forms also read the weights:\n")
    common.print_table(
        ["dtype", "weights", "traffic, separate", "fused", "saved", "resident, separate", "fused", "saved"],
        [
            [layer.dtype, byte_size(layer.weight_bytes)]
            + [
                cell
                for each in (layer.traffic, layer.resident)
                for cell in (byte_size(each.separate_bytes), byte_size(each.fused_bytes), f"{each.savings_pct:.2f}%")
            ]
            for layer in layers
        ],
    )
    if measured := report.get("measured"):
        fused, separate = measured["fused_ms"], measured["separate_ms"]
        print(f"\nMeasured with {dtype} on {measured['adapter']}:")
        print(f"fused {fused:.3f} ms, separate {separate:.3f} ms, a speed-up of {separate / fused:.2f}.")
