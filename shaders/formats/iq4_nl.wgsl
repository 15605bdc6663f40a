// IQ4_NL: weight = scale · level[quant], with four bits a weight and an f16 scale a run.

fn iq4_nl_scales(run: IQ4_NL_Run) -> vec4f {
    return whole_run(unpack2x16float(run.scale).x, 0.0);
}

fn iq4_nl_quants(run: IQ4_NL_Run, quad: u32) -> vec4f {
    return iq4_levels(four_bits(run.low, quad));
}
{{- use("lib/iq4_levels.wgsl") }}
