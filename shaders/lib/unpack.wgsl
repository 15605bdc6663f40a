// Bit fields to floats, for the dtype decoders.

// The four bytes of a word, each masked and less `zero`. A field placed in the mantissa of a power of two is
// converted by one subtraction, exactly. A GPU's own integer conversion runs at a fraction of that rate.
fn unpack_bytes(word: u32, mask: u32, zero: f32) -> vec4f {
    const POWERS = vec4f(8388608.0, 32768.0, 8388608.0, 32768.0);
    let fields = vec4u(word, word, word >> 16u, word >> 16u) & vec4u(mask, mask << 8u, mask, mask << 8u);
    return bitcast<vec4f>(fields | bitcast<vec4u>(POWERS)) - (POWERS + zero);
}

// Quad `quad` of a plane of 4, 2 or 1 bits a weight, in the low bits of each byte.
fn four_bits(plane: vec4u, quad: u32) -> u32 {
    return (plane[quad % 4u] >> (quad / 4u * 4u)) & 0x0f0f0f0fu;
}

fn two_bits(plane: vec2u, quad: u32) -> u32 {
    return (plane[quad % 2u] >> (quad / 2u * 2u)) & 0x03030303u;
}

fn one_bit(plane: u32, quad: u32) -> u32 {
    return (plane >> quad) & 0x01010101u;
}

// The same factor and offset for both halves of a run.
fn whole_run(factor: f32, offset: f32) -> vec4f {
    return vec4f(factor, factor, offset, offset);
}

// The two words with quad `quad` of a run of 16-bit floats.
fn half_words(part0: vec4u, part1: vec4u, part2: vec4u, part3: vec4u, quad: u32) -> vec2u {
    let part = select(select(part3, part2, quad < 6u), select(part1, part0, quad < 2u), quad < 4u);
    return select(part.zw, part.xy, quad % 2u == 0u);
}
