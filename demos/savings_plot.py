"""What fusing saves in a layer of Llama 3.1 8B, drawn over the batch size. Usage: savings_plot.py [FILE]"""

import sys
from pathlib import Path

import gpuffn as gf
from gpuffn.savings import layer_bytes, plot_savings

SIZES = 1, 4096, 14336
path = Path(sys.argv[1] if len(sys.argv) > 1 else "savings.png")

print(f"Of the activation traffic: {gf.calculate_fused_ffn_savings(*SIZES).savings_pct:.1f}% saved")
print(f"Of all the traffic, with Q4_K weights: {layer_bytes(*SIZES, 'q4_k').traffic.savings_pct:.1f}% saved")
plot_savings(path, *SIZES)
print(f"Wrote {path}")
