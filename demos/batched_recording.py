"""Eight FFN layers in one submit, with the GPU time of each kind of op."""

import numpy as np

import gpuffn as gf

HIDDEN, INTERMEDIATE, LAYERS = 512, 1536, 8
rng = np.random.default_rng(0)


def random_weight(rows: int, columns: int) -> gf.WeightBuffer:
    return gf.weight(rng.normal(0, columns**-0.5, (rows, columns)), "q4_k")


gate, up = random_weight(INTERMEDIATE, HIDDEN), random_weight(INTERMEDIATE, HIDDEN)
down = random_weight(HIDDEN, INTERMEDIATE)
norm_weight = gf.tensor(np.ones(HIDDEN))
x, update = gf.tensor(rng.normal(size=(4, HIDDEN))), gf.zeros((4, HIDDEN))

recorder = gf.create_profiling_recorder()
for _ in range(LAYERS):
    x, inv_rms = gf.record_rmsnorm_stats(recorder, x, update)
    hidden = gf.record_fused_ffn_from_rmsnorm_stats(recorder, x, inv_rms, norm_weight, gate, up)
    update = gf.record_linear(recorder, hidden, down)

graph = recorder.capture()
for _ in range(2):  # the first run includes the driver's compilation
    graph.replay()

print(f"{recorder.get_stats().op_count} ops in one submit on {gf.default_device().info.name}")
print(recorder.format_profile_report(recorder.resolve_profile_timings()))
print("First values:", update.numpy()[0, :4])
