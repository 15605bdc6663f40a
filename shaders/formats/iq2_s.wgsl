// IQ2_S: a run has four 10-bit entries, a sign for each weight, and a 4-bit scale for each half.

fn iq2_s_entry(run: IQ2_S_Run, i: u32) -> u32 {
    return ((run.low >> (8u * i)) & 255u) | (((run.high >> (2u * i)) & 3u) << 8u);
}

fn iq2_s_scales(run: IQ2_S_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x / 8.0, vec2u(run.scales & 15u, run.scales >> 4u), GRID_ZERO);
}

fn iq2_s_bytes(run: IQ2_S_Run, quad: u32) -> u32 {
    return iq2_bytes(run.grid0, quad, run.signs >> (4u * quad));
}
{{- use("lib/grids.wgsl") }}
