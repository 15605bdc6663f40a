// IQ4_XS: weight = unit · (scale − 32) · level[quant], with four bits a weight.
// A block's header has the f16 unit, the high two bits of each run's scale, and then a word of their low four.

fn iq4_xs_scales(run: IQ4_XS_Run) -> vec4f {
    let low = (run.header.y >> (4u * run.index)) & 15u;
    let high = (run.header.x >> (16u + 2u * run.index)) & 3u;
    return centered(unpack2x16float(run.header.x).xx * f32(i32(low | (high << 4u)) - 32), 128.0);
}

fn iq4_xs_bytes(run: IQ4_XS_Run, quad: u32) -> u32 {
    return iq4_levels(four_bits(run.low, quad));
}
{{- use("lib/iq4_levels.wgsl") }}
