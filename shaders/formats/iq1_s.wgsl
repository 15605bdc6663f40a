// IQ1_S: a run has four 11-bit entries. After their high three bits come its 3-bit scale and the sign of its shift.

fn iq1_s_entry(run: IQ1_S_Run, i: u32) -> u32 {
    return ((run.low >> (8u * i)) & 255u) | (((run.high >> (3u * i)) & 7u) << 8u);
}

fn iq1_s_scales(run: IQ1_S_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x / 8.0, vec2u((run.high >> 12u) & 7u), 9u);
}

fn iq1_s_bytes(run: IQ1_S_Run, quad: u32) -> u32 {
    return iq1_bytes(run.grid0, quad, run.high >> 15u);
}
{{- use("lib/grids.wgsl") }}
