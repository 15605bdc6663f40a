// Q5_0: weight = scale · (quant − 16), with five bits a weight and an f16 scale a run.

fn q5_0_scales(run: Q5_0_Run) -> vec4f {
    return centered(unpack2x16float(run.scale).xx, 16.0);
}

fn q5_0_bytes(run: Q5_0_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad) | (one_bit(run.high, quad) << 4u);
}
