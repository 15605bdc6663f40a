// Q3_K: weight = unit · (scale − 32) · (quant − 4), with three bits a weight.
// A block's header has a 6-bit scale for each half of a run, the low four bits in words 0 and 1 and the high two in
// word 2, and then the f16 unit.

fn q3_k_scales(run: Q3_K_Run) -> vec4f {
    let byte = run.index % 2u * 16u;
    let low = select(run.header.x, run.header.y, run.index % 4u >= 2u) >> (byte + run.index / 4u * 4u);
    let high = run.header.z >> (byte + run.index / 2u * 2u);
    let scales = vec2f(unpack4xI8((low & 0x0f0fu) | ((high & 0x0303u) << 4u)).xy - 32);
    return centered(unpack2x16float(run.header.w).x * scales, 4.0);
}

fn q3_k_bytes(run: Q3_K_Run, quad: u32) -> u32 {
    return two_bits(run.low, quad) | (one_bit(run.high, quad) << 2u);
}
