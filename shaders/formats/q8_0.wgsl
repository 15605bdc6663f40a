// Q8_0: weight = scale · quant, with a signed byte a weight and an f16 scale a run.

fn q8_0_scales(run: Q8_0_Run) -> vec4f {
    return centered(unpack2x16float(run.scale).xx, 128.0);
}

fn q8_0_bytes(run: Q8_0_Run, quad: u32) -> u32 {
    let word = select(run.second, run.first, quad < 4u)[quad % 4u];
    return word ^ 0x80808080u;
}
