// Q4_1: weight = scale · quant + offset, with four bits a weight and both as f16 for each run.

fn q4_1_scales(run: Q4_1_Run) -> vec4f {
    return unpack2x16float(run.scale).xxyy;
}

fn q4_1_bytes(run: Q4_1_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad);
}
