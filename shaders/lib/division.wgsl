// Python's // and % of floats. WGSL's % goes through a rounded quotient, which is wrong once that is large.
{{- use("lib/floats.wgsl") }}

// The whole quotient of |a| by |b|, and the exact remainder. It is a long division of the mantissas, by bytes.
fn divide_magnitudes(a: f32, b: f32) -> vec2f {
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
    let is_smaller = magnitude_bits(a) < magnitude_bits(b);
    return select(vec2f(quotient, scaled(f32(rest), divisor.exponent)), vec2f(0.0, abs(a)), is_smaller);
}

fn floored_quotient(a: f32, b: f32) -> f32 {
    let parts = divide_magnitudes(a, b);
    let is_negative = sign_bit(a) != sign_bit(b);
    let rounds_away = is_negative && is_true(parts.y) && is_finite(b);
    let magnitude = select(infinity(), parts.x + f32(rounds_away), is_finite(a) && is_true(b));
    let is_undefined = !are_ordered(a, b) || !(is_true(a) || is_true(b)) || !(is_finite(a) || is_finite(b));
    return select(with_sign(magnitude, is_negative), nan(), is_undefined);
}

fn floored_remainder(a: f32, b: f32) -> f32 {
    let rest = divide_magnitudes(a, b).y;
    let magnitude = select(rest, abs(b) - rest, sign_bit(a) != sign_bit(b) && is_true(rest));
    return select(nan(), with_sign(magnitude, sign_bit(b)), is_finite(a) && is_true(b) && !is_nan(b));
}
