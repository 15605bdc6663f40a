// Python's // and % of floats. WGSL's % goes through a rounded quotient, which is wrong once that is large.
{{- use("lib/floats.wgsl") }}

// The remainder counts b's last places. As a float it could be subnormal, which a GPU takes for 0.
struct Division {
    quotient: f32,
    rest: u32,
}

// The long division of |a| by |b|, a byte at a time, where |a| is not the smaller.
fn long_division(a: f32, b: f32) -> Division {
    let dividend = float_parts(a);
    let divisor = float_parts(b);
    var quotient = f32(dividend.mantissa / divisor.mantissa);
    var rest = dividend.mantissa % divisor.mantissa;
    for (var left = dividend.exponent - divisor.exponent; left > 0; left -= 8) {
        let bits = min(left, 8);
        rest <<= u32(bits);
        quotient = quotient * power_of_two(bits) + f32(rest / divisor.mantissa);
        rest %= divisor.mantissa;
    }
    return Division(quotient, rest);
}

fn floored_quotient(a: f32, b: f32) -> f32 {
    let division = long_division(a, b);
    let is_smaller = magnitude_bits(a) < magnitude_bits(b);
    let is_negative = sign_bit(a) != sign_bit(b);
    let has_rest = select(division.rest != 0u, is_true(a) && is_finite(b), is_smaller);
    let finite = select(division.quotient, 0.0, is_smaller) + f32(is_negative && has_rest);
    let magnitude = select(infinity(), finite, is_finite(a) && is_true(b));
    let is_undefined = !are_ordered(a, b) || !(is_true(a) || is_true(b)) || !(is_finite(a) || is_finite(b));
    return select(with_sign(magnitude, is_negative), nan(), is_undefined);
}

fn floored_remainder(a: f32, b: f32) -> f32 {
    let rest = long_division(a, b).rest;
    let divisor = float_parts(b);
    let signs_differ = sign_bit(a) != sign_bit(b);
    let of_larger = scaled(f32(select(rest, divisor.mantissa - rest, signs_differ && rest != 0u)), divisor.exponent);
    let of_smaller = select(a, a + b, signs_differ && is_true(a));
    let magnitude = select(of_larger, of_smaller, magnitude_bits(a) < magnitude_bits(b));
    return select(nan(), with_sign(magnitude, sign_bit(b)), is_finite(a) && is_true(b) && !is_nan(b));
}
