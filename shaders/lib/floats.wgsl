// The parts of a float, and arithmetic that is exact whatever a compiler does to it.
{{- use("lib/math.wgsl") }}

// x itself, hidden from a compiler that would reorder the arithmetic around it and lose the rounding that matters.
fn opaque(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) | (params.grid_width >> 31u));
}

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_infinite(x: f32) -> bool {
    return magnitude_bits(x) == 0x7f800000u;
}

fn sign_bit(x: f32) -> bool {
    return bitcast<u32>(x) >= 0x80000000u;
}

// The magnitude of x with a sign. Drivers may drop the sign of a zero that they compute.
fn with_sign(x: f32, is_negative: bool) -> f32 {
    return bitcast<f32>(magnitude_bits(x) | select(0u, 0x80000000u, is_negative));
}

// A result that was computed from a finite x, with x's sign. Any other x passes through.
fn signed_like(result: f32, x: f32) -> f32 {
    return select(x, with_sign(result, sign_bit(x)), is_finite(x));
}

// A magnitude as mantissa · 2^exponent. The mantissa has exactly 24 bits, also for a subnormal number.
struct FloatParts {
    mantissa: u32,
    exponent: i32,
}

fn float_parts(x: f32) -> FloatParts {
    let is_subnormal = magnitude_bits(x) < 0x800000u;
    let bits = select(magnitude_bits(x), bitcast<u32>(f32(magnitude_bits(x))), is_subnormal);
    return FloatParts((bits & 0x7fffffu) | 0x800000u, i32(bits >> 23u) - select(150, 299, is_subnormal));
}

fn power_of_two(exponent: i32) -> f32 {
    return bitcast<f32>(u32(exponent + 127) << 23u);
}

// x · 2^exponent. Two factors let the exponent be twice as large as a float's.
fn scaled(x: f32, exponent: i32) -> f32 {
    let first = exponent >> 1u;
    return opaque(x * power_of_two(first)) * power_of_two(exponent - first);
}

// The rounded sum and its error, where a is the larger or is zero.
fn exact_sum(a: f32, b: f32) -> vec2f {
    let sum = opaque(opaque(a) + opaque(b));
    return vec2f(sum, opaque(opaque(b) - opaque(sum - opaque(a))));
}

// The rounded product and its error. WGSL's `fma` may round twice, so the factors are split into halves of 12 bits.
fn exact_product(a: f32, b: f32) -> vec2f {
    let factors = vec2f(opaque(a), opaque(b));
    let high = bitcast<vec2f>(bitcast<vec2u>(factors) & vec2u(0xfffff000u));
    let low = vec2f(opaque(factors.x - high.x), opaque(factors.y - high.y));
    let product = opaque(factors.x * factors.y);
    var error = opaque(high.x * high.y - product);
    error = opaque(error + high.x * low.y);
    error = opaque(error + low.x * high.y);
    return vec2f(product, opaque(error + low.x * low.y));
}

// The neighbour of a towards b. `bits` is a in a format whose sign is the bit `sign_mask`, and so is the result.
fn next_bits(bits: u32, sign_mask: u32, a: f32, b: f32) -> u32 {
    let sign_of_b = select(0u, sign_mask, sign_bit(b));
    let shrinks = sign_bit(a) != sign_bit(b) || magnitude_bits(b) < magnitude_bits(a);
    let stepped = select(bits + 1u, bits - 1u, shrinks);
    let moved = select(sign_of_b | 1u, stepped, is_true(a));
    let next = select(moved, (bits & ~sign_mask) | sign_of_b, sort_key(a) == sort_key(b));
    return select(sign_mask - 1u, next, are_ordered(a, b));
}
