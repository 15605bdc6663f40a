// Q8_0: weight = scale · quant, with a signed byte a weight and an f16 scale a run.

fn q8_0_scales(run: Q8_0_Run) -> vec4f {
    return whole_run(unpack2x16float(run.scale).x, 0.0);
}

fn q8_0_quants(run: Q8_0_Run, quad: u32) -> vec4f {
    let word = select(run.second, run.first, quad < 4u)[quad % 4u];
    return unpack_bytes(word ^ 0x80808080u, 0xffu, 128.0);
}
