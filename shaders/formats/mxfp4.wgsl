// MXFP4: a weight is a float of four bits, and a run has one byte of exponent.

fn mxfp4_scales(run: MXFP4_Run) -> vec4f {
    let half_power = bitcast<f32>((max(run.exponent, 1u) - 1u) << 23u);
    return centered(vec2f(half_power), 12.0);
}

// Doubled, the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn mxfp4_bytes(run: MXFP4_Run, quad: u32) -> u32 {
    let quants = four_bits(run.low, quad);
    let beyond_four = quants & (((quants >> 2u) & 0x01010101u) * 3u);
    let magnitudes = (quants & 0x07070707u) + beyond_four + (beyond_four & (beyond_four << 1u));
    return signed_bytes(magnitudes, (quants >> 3u) & 0x01010101u, 12u);
}
{{- use("lib/signs.wgsl") }}
