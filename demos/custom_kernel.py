"""A kernel of your own that reads Q4_K weights through gpuffn's decoder: the length of each row."""

import numpy as np

import gpuffn as gf

row_lengths = gf.Kernel(
    """
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x >= params.matrix_rows {
            return;
        }
        var squares = 0.0;
        for (var quad = 0u; quad < params.matrix_columns / 4u; quad++) {
            let values = matrix_quad(id.x, quad);
            squares += dot(values, values);
        }
        lengths[id.x] = sqrt(squares) * params.scale;
    }
    """,
    name="row_lengths",
    bindings={"matrix": gf.Weights(), "lengths": gf.Write("f32")},
    params={"scale": "f32"},
)

blocks = gf.quantize(np.random.default_rng(0).normal(size=(100, 512)), "q4_k")
with gf.CommandRecorder() as recorder:
    lengths = recorder.empty(100)
    row_lengths.record(
        recorder, 2, matrix=gf.weight_from_blocks(blocks, "q4_k", (100, 512)), lengths=lengths, scale=0.5
    )

expected = 0.5 * np.linalg.norm(gf.dequantize(blocks, "q4_k", (100, 512)), axis=1)
print("WGSL: ", lengths.numpy()[:4])
print("NumPy:", expected[:4])
np.testing.assert_allclose(lengths.numpy(), expected, rtol=1e-5)
