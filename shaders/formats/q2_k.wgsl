// Q2_K: weight = d · scale · quant − dmin · minimum, with two bits a weight.
// A block of eight runs has d and dmin as f16, and a byte for each half of a run: its scale, then its minimum.

fn q2_k_scales(run: Q2_K_Run) -> vec4f {
    let pair = run.scales[run.index / 2u] >> (run.index % 2u * 16u);
    let units = unpack2x16float(run.units);
    return vec4f(vec4i((vec4u(pair) >> vec4u(0u, 8u, 4u, 12u)) & vec4u(15u))) * vec4f(units.xx, -units.yy);
}

fn q2_k_bytes(run: Q2_K_Run, quad: u32) -> u32 {
    return two_bits(run.low, quad);
}
