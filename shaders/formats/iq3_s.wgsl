// IQ3_S: a run has eight 9-bit entries and a sign for each weight. A block has a word of its runs' 4-bit scales.

fn iq3_s_entry(run: IQ3_S_Run, i: u32) -> u32 {
    return ((run.low[i / 4u] >> (i % 4u * 8u)) & 255u) | (((run.high >> i) & 1u) << 8u);
}

fn iq3_s_scales(run: IQ3_S_Run) -> vec4f {
    return odd_scales(unpack2x16float(run.unit).x, vec2u((run.scales >> (4u * run.index)) & 15u), GRID_ZERO);
}

fn iq3_s_bytes(run: IQ3_S_Run, quad: u32) -> u32 {
    return grid_signed(select(run.grid1, run.grid0, quad < 4u)[quad % 4u], run.signs >> (4u * quad));
}
{{- use("lib/grids.wgsl") }}
