// Q4_0: weight = scale · (quant − 8), with four bits a weight and an f16 scale a run.

fn q4_0_scales(run: Q4_0_Run) -> vec4f {
    return centered(unpack2x16float(run.scale).xx, 8.0);
}

fn q4_0_bytes(run: Q4_0_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad);
}
