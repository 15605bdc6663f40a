// IQ3_XXS: a run has eight entries of a byte, and a word of four 7-bit signs and its 4-bit scale.

fn iq3_xxs_entry(run: IQ3_XXS_Run, i: u32) -> u32 {
    return (run.low[i / 4u] >> (i % 4u * 8u)) & 255u;
}

fn iq3_xxs_scales(run: IQ3_XXS_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x / 4.0, vec2u(run.signs >> 28u), GRID_ZERO);
}

fn iq3_xxs_bytes(run: IQ3_XXS_Run, quad: u32) -> u32 {
    let signs = signs_of_seven(run.signs >> (quad / 2u * 7u), quad);
    return grid_signed(select(run.grid1, run.grid0, quad < 4u)[quad % 4u], signs);
}
{{- use("lib/grids.wgsl") }}
