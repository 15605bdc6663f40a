// Q4_0: weight = scale · (quant − 8), with four bits a weight and an f16 scale a run.

fn q4_0_scales(run: Q4_0_Run) -> vec4f {
    return whole_run(unpack2x16float(run.scale).x, 0.0);
}

fn q4_0_quants(run: Q4_0_Run, quad: u32) -> vec4f {
    return unpack_bytes(four_bits(run.low, quad), 15u, 8.0);
}
