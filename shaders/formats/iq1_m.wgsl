// IQ1_M: a run has four 11-bit entries, each with the sign of its own shift, and a 3-bit scale for each half.
// A block's scales are four 16-bit fields, whose top nibbles together are its f16 unit.

fn iq1_m_entry(run: IQ1_M_Run, i: u32) -> u32 {
    return ((run.low >> (8u * i)) & 255u) | (((run.high >> (4u * i)) & 7u) << 8u);
}

fn iq1_m_scales(run: IQ1_M_Run) -> vec4f {
    let bytes = ((run.scales >> vec2u(12u)) & vec2u(15u)) | ((run.scales >> vec2u(24u)) & vec2u(0xf0u));
    let pair = run.scales[run.index / 4u] >> (run.index / 2u % 2u * 16u + run.index % 2u * 6u);
    return odd_scales(unpack2x16float(bytes.x | (bytes.y << 8u)).x / 8.0, vec2u(pair, pair >> 3u) & vec2u(7u), 9u);
}

fn iq1_m_bytes(run: IQ1_M_Run, quad: u32) -> u32 {
    return iq1_bytes(run.grid0, quad, (run.high >> (quad / 2u * 4u + 3u)) & 1u);
}
{{- use("lib/grids.wgsl") }}
