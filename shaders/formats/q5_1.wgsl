// Q5_1: weight = scale · quant + offset, with five bits a weight and both as f16 for each run.

fn q5_1_scales(run: Q5_1_Run) -> vec4f {
    return unpack2x16float(run.scale).xxyy;
}

fn q5_1_quants(run: Q5_1_Run, quad: u32) -> vec4f {
    return unpack_bytes(four_bits(run.low, quad) | (one_bit(run.high, quad) << 4u), 31u, 0.0);
}
