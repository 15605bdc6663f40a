// Q5_0: weight = scale · (quant − 16), with five bits a weight and an f16 scale a run.

fn q5_0_scales(run: Q5_0_Run) -> vec4f {
    return whole_run(unpack2x16float(run.scale).x, 0.0);
}

fn q5_0_quants(run: Q5_0_Run, quad: u32) -> vec4f {
    return unpack_bytes(four_bits(run.low, quad) | (one_bit(run.high, quad) << 4u), 31u, 16.0);
}
