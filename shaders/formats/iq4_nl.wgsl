// IQ4_NL: weight = scale · level[quant], with four bits a weight and an f16 scale a run.

fn iq4_nl_scales(run: IQ4_NL_Run) -> vec4f {
    return centered(unpack2x16float(run.scale).xx, 128.0);
}

fn iq4_nl_bytes(run: IQ4_NL_Run, quad: u32) -> u32 {
    return iq4_levels(four_bits(run.low, quad));
}
{{- use("lib/iq4_levels.wgsl") }}
