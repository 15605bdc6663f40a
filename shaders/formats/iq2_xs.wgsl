// IQ2_XS: a run has four 9-bit entries, each with seven bits of signs above it, and a 4-bit scale for each half.

fn iq2_xs_entry(run: IQ2_XS_Run, i: u32) -> u32 {
    return (run.words[i / 2u] >> (i % 2u * 16u)) & 511u;
}

fn iq2_xs_scales(run: IQ2_XS_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x / 8.0, vec2u(run.scales & 15u, run.scales >> 4u), GRID_ZERO);
}

fn iq2_xs_bytes(run: IQ2_XS_Run, quad: u32) -> u32 {
    return iq2_bytes(run.grid0, quad, signs_of_seven(run.words[quad / 4u] >> (quad / 2u % 2u * 16u + 9u), quad));
}
{{- use("lib/grids.wgsl") }}
