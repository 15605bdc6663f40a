// Q2_K: weight = d · scale · quant − dmin · minimum, with two bits a weight.
// A block of eight runs has d and dmin as f16, and a byte for each half of a run: its scale, then its minimum.

fn q2_k_scales(run: Q2_K_Run) -> vec4f {
    let pair = run.scales[run.index / 2u] >> (run.index % 2u * 16u);
    let units = unpack2x16float(run.units);
    return unpack_bytes((pair & 0xffffu) | ((pair >> 4u) << 16u), 15u, 0.0) * vec4f(units.xx, -units.yy);
}

fn q2_k_quants(run: Q2_K_Run, quad: u32) -> vec4f {
    return unpack_bytes(two_bits(run.low, quad), 3u, 0.0);
}
