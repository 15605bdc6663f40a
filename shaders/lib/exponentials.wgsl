// Exponentials, logarithms and powers, within a few ulp. WGSL's own lose a digit or more, and all of them near log(1).
{{- use("lib/floats.wgsl") }}

const LN_2 = 0.6931471806;
// The high part has 15 bits, so its product with an exponent is exact.
const LN_2_HIGH = 0.693145751953125;
const LN_2_LOW = 1.42860682e-6;
const LOG2_E = 1.442695041;

// A positive number as (1 + fraction) · 2^exponent, where 1 + fraction is between √½ and √2.
struct NearOne {
    fraction: f32,
    exponent: i32,
}

fn near_one(x: f32) -> NearOne {
    let parts = float_parts(x);
    let shift = select(23, 24, parts.mantissa > 0xb504f3u);
    let fraction = f32(i32(parts.mantissa) - (1 << u32(shift))) * power_of_two(-shift);
    return NearOne(fraction, parts.exponent + shift);
}

// e^(x + low), where `low` has what x lost to rounding.
fn split_exponential(x: f32, low: f32) -> NearOne {
    let bounded = clamp(x, -110.0, 110.0);
    let exponent = round(bounded * LOG2_E);
    let r = opaque(bounded - exponent * LN_2_HIGH) + opaque(low - exponent * LN_2_LOW);
    let series = 0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r / 5040.0))));
    return NearOne(opaque(r + opaque(r * r * series)), i32(exponent));
}

// e^x · 2^shift, which may be finite where e^x is not.
fn shifted_exponential(x: f32, shift: i32) -> f32 {
    let parts = split_exponential(x, 0.0);
    return select(scaled(opaque(1.0 + parts.fraction), parts.exponent + shift), x, is_nan(x));
}

fn exponential(x: f32) -> f32 {
    return shifted_exponential(x, 0);
}

fn exponential_minus_one(x: f32) -> f32 {
    let parts = split_exponential(x, 0.0);
    let scale = power_of_two(clamp(parts.exponent, -64, 64));
    let result = select(scale * parts.fraction + opaque(scale - 1.0), exponential(x), x > 32.0);
    return select(with_sign(result, sign_bit(x)), x, is_nan(x));
}

// 1/3 + z/5 + z²/7 + …, for |z| under 0.18. Then atanh(s) is s + s³ · odd_series(s²), and atan has −s² in its place.
fn odd_series(z: f32) -> f32 {
    let tail = 1.0 / 11.0 + z * (1.0 / 13.0 + z * (1.0 / 15.0 + z / 17.0));
    return 1.0 / 3.0 + z * (1.0 / 5.0 + z * (1.0 / 7.0 + z * (1.0 / 9.0 + z * tail)));
}

// ln(1 + f) is 2 · atanh(f / (2 + f)). With f as the first term, the quotient's error is only in a small correction.
fn small_logarithm(f: f32) -> f32 {
    let s = f / opaque(2.0 + f);
    return opaque(f - opaque(s * (f - 2.0 * s * s * odd_series(s * s))));
}

// What a logarithm in any base gives where x is not positive and finite.
fn logarithm_or_limit(result: f32, x: f32) -> f32 {
    let of_nonzero = select(select(x, result, is_finite(x)), nan(), sign_bit(x));
    return select(-infinity(), of_nonzero, is_true(x));
}

// The logarithm in a base, given that of 2 in two parts, and that of e.
fn logarithm_in(x: f32, of_two_high: f32, of_two_low: f32, of_e: f32) -> f32 {
    let parts = near_one(x);
    let exponent = f32(parts.exponent);
    let low = opaque(exponent * of_two_low + small_logarithm(parts.fraction) * of_e);
    return logarithm_or_limit(exponent * of_two_high + low, x);
}

fn logarithm(x: f32) -> f32 {
    return logarithm_in(x, LN_2_HIGH, LN_2_LOW, 1.0);
}

fn binary_logarithm(x: f32) -> f32 {
    return logarithm_in(x, 1.0, 0.0, LOG2_E);
}

fn decimal_logarithm(x: f32) -> f32 {
    return logarithm_in(x, 0.301025390625, 4.60503898e-6, 0.4342944819);
}

fn logarithm_of_one_plus(x: f32) -> f32 {
    let is_small = x > -0.29 && x < 0.41 && !is_nan(x);
    return select(logarithm(1.0 + x), with_sign(small_logarithm(x), sign_bit(x)), is_small);
}

fn logarithm_of_sum(a: f32, b: f32) -> f32 {
    // The difference of equal infinities would be NaN.
    let distance = select(abs(a - b), 0.0, a == b);
    return select(nan(), max(a, b) + logarithm_of_one_plus(exponential(-distance)), are_ordered(a, b));
}

// ln |x| and what that lost to rounding. A power multiplies the logarithm's error by as much as 88.
fn wide_logarithm(x: f32) -> vec2f {
    let parts = near_one(x);
    let denominator = exact_sum(2.0, parts.fraction);
    let s = parts.fraction / denominator.x;
    let product = exact_product(s, denominator.x);
    let s_low = (opaque(parts.fraction - product.x) - product.y - s * denominator.y) / denominator.x;
    let tail = 2.0 * (s_low + s * s * (s_low + s * odd_series(s * s)));
    let exponent = f32(parts.exponent);
    let head = exact_sum(exponent * LN_2_HIGH, 2.0 * s);
    return exact_sum(head.x, head.y + exponent * LN_2_LOW + tail);
}

// |a|^b, for b that is not 0.
fn power_of_magnitude(a: f32, b: f32) -> f32 {
    let wide = wide_logarithm(a);
    let product = exact_product(b, wide.x);
    let parts = split_exponential(product.x, product.y + b * wide.y);
    let result = scaled(opaque(1.0 + parts.fraction), parts.exponent);
    let limit = select(0.0, infinity(), (abs(a) > 1.0) != sign_bit(b));
    let is_in_range = is_true(a) && is_finite(a) && is_finite(b) && abs(product.x) < 110.0;
    return select(select(limit, result, is_in_range), 1.0, abs(a) == 1.0);
}

fn power(a: f32, b: f32) -> f32 {
    let is_odd = is_finite(b) && fract(b * 0.5) == 0.5;
    let result = with_sign(power_of_magnitude(a, b), sign_bit(a) && is_odd);
    let is_complex = a < 0.0 && is_finite(a) && is_finite(b) && floor(b) != b;
    let is_one = !is_true(b) || bitcast<u32>(a) == 0x3f800000u;
    return select(select(result, nan(), is_complex || !are_ordered(a, b)), 1.0, is_one);
}
