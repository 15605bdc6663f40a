// Q6_K: weight = unit · scale · (quant − 32), with six bits a weight.
// A block of eight runs has one f16 unit, and a signed byte of scale for each half of a run.

fn q6_k_scales(run: Q6_K_Run) -> vec4f {
    let pair = run.scales[run.index / 2u] >> (run.index % 2u * 16u);
    return vec4f(unpack2x16float(run.unit).x * unpack_bytes(pair ^ 0x8080u, 0xffu, 128.0).xy, 0.0, 0.0);
}

fn q6_k_quants(run: Q6_K_Run, quad: u32) -> vec4f {
    return unpack_bytes(four_bits(run.low, quad) | (two_bits(run.high, quad) << 4u), 63u, 32.0);
}
