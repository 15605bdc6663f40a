// Q6_K: weight = unit · scale · (quant − 32), with six bits a weight.
// A block of eight runs has one f16 unit, and a signed byte of scale for each half of a run.

fn q6_k_scales(run: Q6_K_Run) -> vec4f {
    let pair = run.scales[run.index / 2u] >> (run.index % 2u * 16u);
    return centered(unpack2x16float(run.unit).x * vec2f(unpack4xI8(pair).xy), 32.0);
}

fn q6_k_bytes(run: Q6_K_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad) | two_high_bits(run.high, quad);
}
