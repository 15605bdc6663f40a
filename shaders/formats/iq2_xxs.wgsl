// IQ2_XXS: a run has a word of four entries, and a word of their 7-bit signs and its 4-bit scale.

fn iq2_xxs_entry(run: IQ2_XXS_Run, i: u32) -> u32 {
    return (run.words.x >> (8u * i)) & 255u;
}

fn iq2_xxs_scales(run: IQ2_XXS_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x / 8.0, vec2u(run.words.y >> 28u), GRID_ZERO);
}

fn iq2_xxs_bytes(run: IQ2_XXS_Run, quad: u32) -> u32 {
    return iq2_bytes(run.grid0, quad, signs_of_seven(run.words.y >> (quad / 2u * 7u), quad));
}
{{- use("lib/grids.wgsl") }}
