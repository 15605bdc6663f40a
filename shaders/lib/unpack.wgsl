// Bit fields to floats, for the dtype decoders.

// The four bytes of a word as floats, exactly, in units of BYTE_UNIT. The fastest way differs by device.
{%- if byte_unpacking is not defined or byte_unpacking == "mantissa" %}
// A byte placed in the mantissa of a power of two is converted by one subtraction.
const BYTE_UNIT = 1.0;
fn unpack_bytes(word: u32) -> vec4f {
    const POWERS = vec4f(8388608.0, 32768.0, 8388608.0, 32768.0);
    let fields = vec4u(word, word, word >> 16u, word >> 16u) & vec4u(0xffu, 0xff00u, 0xffu, 0xff00u);
    return bitcast<vec4f>(fields | bitcast<vec4u>(POWERS)) - POWERS;
}
{%- elif byte_unpacking == "half" %}
// A byte is a subnormal f16 as it stands, so one mask serves two of them.
const BYTE_UNIT = 16777216.0;
fn unpack_bytes(word: u32) -> vec4f {
    return vec4f(unpack2x16float(word & 0x00ff00ffu), unpack2x16float((word >> 8u) & 0x00ff00ffu)).xzyw;
}
{%- else %}
// The device's own conversion.
const BYTE_UNIT = 1.0;
fn unpack_bytes(word: u32) -> vec4f {
    return vec4f(unpack4xU8(word));
}
{%- endif %}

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

// The same two bits, above a quant's low four. Compilers do not merge that shift with the one that finds them.
fn two_high_bits(plane: vec2u, quad: u32) -> u32 {
    let word = plane[quad % 2u];
    let shift = quad / 2u * 2u;
    return select(word << (4u - shift), word >> (shift - 4u), shift > 4u) & 0x30303030u;
}

// The same factor and offset for both halves of a run.
fn whole_run(factor: f32, offset: f32) -> vec4f {
    return vec4f(factor, factor, offset, offset);
}

// For quants that stand `zero` above their values. Taking that off as an offset costs nothing for each weight.
fn centered(factors: vec2f, zero: f32) -> vec4f {
    return vec4f(factors, -zero * factors);
}

// The two words with quad `quad` of a run of 16-bit floats.
fn half_words(part0: vec4u, part1: vec4u, part2: vec4u, part3: vec4u, quad: u32) -> vec2u {
    let part = select(select(part3, part2, quad < 6u), select(part1, part0, quad < 2u), quad < 4u);
    return select(part.zw, part.xy, quad % 2u == 0u);
}
