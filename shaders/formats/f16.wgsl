// f16: a run is four planes of two quads each.

fn f16_quants(run: F16_Run, quad: u32) -> vec4f {
    let words = half_words(run.part0, run.part1, run.part2, run.part3, quad);
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}
