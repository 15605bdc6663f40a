// bf16, the upper half of an f32: a run is four planes of two quads each.

fn bf16_quants(run: BF16_Run, quad: u32) -> vec4f {
    let words = half_words(run.part0, run.part1, run.part2, run.part3, quad);
    return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}
