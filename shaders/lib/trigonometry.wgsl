// The trigonometric functions and their inverses. WGSL's own need have only 11 bits, and only within a half turn.
{{- use("lib/exponentials.wgsl") }}

const QUARTER_PI = 0.7853981634;

// An angle as a count of quarter turns and a rest within ±π/4.
struct ReducedAngle {
    quadrant: u32,
    rest: f32,
}

// 96 bits of 1 / 2π, from the bit `first` on, where the point is before bit 32. A table would need scratch memory.
fn turn_bits(first: u32) -> vec3u {
    var words = vec4u(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
    words = select(words, vec4u(words.yzw, 0x7d4d3770u), first >= 32u);
    words = select(words, vec4u(words.yzw, 0x36d8a566u), first >= 64u);
    words = select(words, vec4u(words.yzw, 0x4f10e410u), first >= 96u);
    words = select(words, vec4u(words.yzw, 0x7f9458eau), first >= 128u);
    let shift = vec3u(first % 32u);
    return (words.xyz << shift) | ((words.yzw >> vec3u(1u)) >> (31u - shift));
}

// The upper 32 bits of a · b.
fn high_product(a: u32, b: u32) -> u32 {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// Payne and Hanek's reduction of |x|. Whole turns overflow an integer product, so it is exact at any size.
fn reduced_angle(x: f32) -> ReducedAngle {
    let parts = float_parts(x);
    let bits = turn_bits(u32(max(parts.exponent + 32, 0)));
    let carried = high_product(parts.mantissa, bits.z);
    let low = parts.mantissa * bits.y + carried;
    let high = parts.mantissa * bits.x + high_product(parts.mantissa, bits.y) + u32(low < carried);

    // Past half of a quadrant, the rest is measured back from the next one.
    let is_past = (high & 0x20000000u) != 0u;
    let flip = select(0u, 0xffffffffu, is_past);
    let fraction = f32((high ^ flip) & 0x3fffffffu) + f32(low ^ flip) / 4294967296.0;
    let rest = with_sign(fraction * (QUARTER_PI / 536870912.0), is_past);
    let is_small = abs(x) < QUARTER_PI;
    return ReducedAngle(select((high >> 30u) + u32(is_past), 0u, is_small), select(rest, abs(x), is_small));
}

// The sine of |x| plus some quarter turns.
fn turned_sine(x: f32, quarters: u32) -> f32 {
    let angle = reduced_angle(x);
    let r = angle.rest;
    let z = r * r;
    let odd = r - r * z * (1.0 / 6.0 - z * (1.0 / 120.0 - z * (1.0 / 5040.0 - z / 362880.0)));
    let even = 1.0 - z * (0.5 - z * (1.0 / 24.0 - z * (1.0 / 720.0 - z * (1.0 / 40320.0 - z / 3628800.0))));
    let quadrant = angle.quadrant + quarters;
    let result = select(even, odd, (quadrant & 1u) == 0u);
    return select(nan(), with_sign(result, sign_bit(result) != ((quadrant & 2u) != 0u)), is_finite(x));
}

fn sine(x: f32) -> f32 {
    return turned_sine(x, select(0u, 2u, sign_bit(x)));
}

fn cosine(x: f32) -> f32 {
    return turned_sine(x, 1u);
}

fn tangent(x: f32) -> f32 {
    return sine(x) / cosine(x);
}

// The angle of the point (x, y).
fn arctangent(y: f32, x: f32) -> f32 {
    let smaller = min(abs(x), abs(y));
    let larger = max(abs(x), abs(y));
    // A GPU's quotient is 0 where the divisor is above 2^126.
    let scale = select(1.0, 0.25, larger > 1e37);
    let quotient = opaque(smaller * scale) / opaque(larger * scale);
    let slope = select(select(0.0, quotient, smaller > 0.0), 1.0, is_infinite(smaller));

    // Above π/8 the angle is measured from the diagonal, where the series converges.
    let is_steep = slope > 0.41421356;
    let t = select(slope, opaque(slope - 1.0) / (slope + 1.0), is_steep);
    var angle = select(0.0, QUARTER_PI, is_steep) + opaque(t - t * t * t * odd_series(-t * t));
    angle = select(angle, 2.0 * QUARTER_PI - angle, abs(y) > abs(x));
    angle = select(angle, 4.0 * QUARTER_PI - angle, sign_bit(x));
    return select(nan(), with_sign(angle, sign_bit(y)), are_ordered(x, y));
}

// 1 − x², as a product that does not cancel near ±1.
fn one_minus_square(x: f32) -> f32 {
    return opaque(1.0 - x) * opaque(1.0 + x);
}

fn arcsine(x: f32) -> f32 {
    return arctangent(x, square_root(one_minus_square(x)));
}

fn arccosine(x: f32) -> f32 {
    return arctangent(square_root(one_minus_square(x)), x);
}

fn hypotenuse(a: f32, b: f32) -> f32 {
    let smaller = min(abs(a), abs(b));
    let larger = max(abs(a), abs(b));
    // The sides are scaled to about 1, so that their squares are in range.
    let exponent = clamp(float_parts(larger).exponent + 23, -126, 126);
    let sides = vec2f(opaque(smaller * power_of_two(-exponent)), opaque(larger * power_of_two(-exponent)));
    let result = select(larger, sqrt(dot(sides, sides)) * power_of_two(exponent), smaller > 0.0);
    return select(select(nan(), result, are_ordered(a, b)), infinity(), is_infinite(a) || is_infinite(b));
}
