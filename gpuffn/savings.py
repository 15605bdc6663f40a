"""What fusing the FFN saves, and how little of a layer's traffic that is."""

from dataclasses import dataclass
from pathlib import Path

from gpuffn import checks
from gpuffn.formats.table import get_format
from gpuffn.plots import new_axes, save_plot


@dataclass(frozen=True)
class FusedFFNSavings:
    """The bytes of activations that an FFN moves, with its gate and up projections separate and fused."""

    separate_bytes: int
    fused_bytes: int
    savings_bytes: int
    savings_pct: float


@dataclass(frozen=True)
class LayerBytes:
    """With the gate and up weights, which both forms read once."""

    dtype: str
    weight_bytes: int
    traffic: FusedFFNSavings
    resident: FusedFFNSavings


def _savings(separate: int, fused: int) -> FusedFFNSavings:
    return FusedFFNSavings(separate, fused, separate - fused, 100 * (separate - fused) / separate)


def calculate_fused_ffn_savings(batch_size: int, hidden_size: int, intermediate_size: int) -> FusedFFNSavings:
    """The f32 activation traffic of separate gate, up and multiply kernels, 4B(2H + 3I), and of the fused one, 4B(H + I).

    The weights are not counted, and at small batches they are nearly all of the traffic: see `layer_bytes`.
    """
    batch = checks.integer("batch_size", batch_size)
    hidden = checks.integer("hidden_size", hidden_size)
    intermediate = checks.integer("intermediate_size", intermediate_size)
    return _savings(4 * batch * (2 * hidden + 3 * intermediate), 4 * batch * (hidden + intermediate))


def layer_bytes(batch_size: int, hidden_size: int, intermediate_size: int, dtype: str) -> LayerBytes:
    activations = calculate_fused_ffn_savings(batch_size, hidden_size, intermediate_size)
    weights = 2 * intermediate_size * get_format(dtype).packed_row_bytes(hidden_size)
    fused = weights + activations.fused_bytes
    resident = _savings(fused + 2 * 4 * batch_size * intermediate_size, fused)
    return LayerBytes(dtype, weights, _savings(weights + activations.separate_bytes, fused), resident)


def plot_savings(path: Path, batch_size: int, hidden_size: int, intermediate_size: int) -> None:
    """Draw the share of the traffic that is saved, over the batch size."""
    sizes = hidden_size, intermediate_size
    batches = sorted({batch_size, *(2**power for power in range(14))})
    axes = new_axes()
    alone = calculate_fused_ffn_savings(1, *sizes).savings_pct
    axes.axhline(alone, color="0.4", linestyle="--", label=f"activations alone ({alone:.0f}%)")
    for dtype in ("q4_k", "q8_0", "f16", "f32"):
        shares = [layer_bytes(batch, *sizes, dtype).traffic.savings_pct for batch in batches]
        axes.plot(batches, shares, marker="o", markevery=[batches.index(batch_size)], label=f"with {dtype} weights")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel=f"Batch size (dots at {batch_size})", ylabel="Memory traffic saved, %", ylim=(0, alone + 8))
    axes.set_title(f"Fused against separate gate and up, {hidden_size} × {intermediate_size}")
    axes.grid(alpha=0.3)
    axes.legend(loc="center left")
    save_plot(axes, path)
