// The hyperbolic functions and their inverses, in forms that neither cancel near 0 nor overflow early.
{{- use("lib/exponentials.wgsl") }}

fn hyperbolic_sine(x: f32) -> f32 {
    let grown = exponential_minus_one(abs(x));
    let small = 0.5 * (grown + grown / opaque(grown + 1.0));
    return signed_like(select(small, shifted_exponential(abs(x), -1), abs(x) > 10.0), x);
}

fn hyperbolic_cosine(x: f32) -> f32 {
    let larger = shifted_exponential(abs(x), -1);
    return larger + 0.25 / larger;
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let grown = exponential_minus_one(2.0 * abs(x));
    let magnitude = select(min(grown / opaque(grown + 2.0), 1.0), 1.0, abs(x) > 9.1);
    return select(with_sign(magnitude, sign_bit(x)), x, is_nan(x));
}

fn hyperbolic_arcsine(x: f32) -> f32 {
    let small = logarithm_of_one_plus(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
    return signed_like(select(small, logarithm(abs(x)) + LN_2, abs(x) > 4096.0), x);
}

fn hyperbolic_arccosine(x: f32) -> f32 {
    let excess = opaque(x - 1.0);
    let small = logarithm_of_one_plus(excess + sqrt(excess * (excess + 2.0)));
    return select(select(small, logarithm(x) + LN_2, x > 4096.0), nan(), x < 1.0 || is_nan(x));
}

fn hyperbolic_arctangent(x: f32) -> f32 {
    let inside = 0.5 * logarithm_of_one_plus(2.0 * abs(x) / opaque(1.0 - abs(x)));
    let magnitude = select(inside, infinity(), abs(x) == 1.0);
    return select(with_sign(magnitude, sign_bit(x)), nan(), abs(x) > 1.0 || is_nan(x));
}
