// Q5_1: weight = scale · quant + offset, with five bits a weight and both as f16 for each run.

fn q5_1_scales(run: Q5_1_Run) -> vec4f {
    return unpack2x16float(run.scale).xxyy;
}

fn q5_1_bytes(run: Q5_1_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad) | (one_bit(run.high, quad) << 4u);
}
