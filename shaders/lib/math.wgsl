// NumPy's functions of one or two numbers. WGSL leaves NaN, infinities and large arguments to the driver, so these do not.
{{- use("lib/activations.wgsl") }}

// WGSL has no constant for either. The last term is zero, which no compiler knows.
fn infinity() -> f32 {
    return bitcast<f32>(0x7f800000u | (params.grid_width >> 31u));
}

fn nan() -> f32 {
    return bitcast<f32>(0x7fc00000u | (params.grid_width >> 31u));
}

fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
}

fn are_ordered(a: f32, b: f32) -> bool {
    return !is_nan(a) && !is_nan(b);
}

fn is_true(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) != 0u;
}

// −1, 0 or 1, as a is under, at or over b.
fn mixed_order(a: i32, b: u32) -> i32 {
    return select(i32(u32(a) > b) - i32(u32(a) < b), -1, a < 0);
}

// Floats as integers in the same order, with NaN last and one zero.
fn sort_key(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), 0xffffffffu, is_nan(x));
}

fn from_sort_key(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

fn maximum(a: f32, b: f32) -> f32 {
    return select(nan(), max(a, b), are_ordered(a, b));
}

fn minimum(a: f32, b: f32) -> f32 {
    return select(nan(), min(a, b), are_ordered(a, b));
}

fn exponential(x: f32) -> f32 {
    // In two factors, so that the argument is always in range.
    let root = exp(clamp(x, -110.0, 110.0) * 0.5);
    return select(root * root, x, is_nan(x));
}

fn logarithm(x: f32) -> f32 {
    // Near 1 a GPU's `log` has only an absolute accuracy.
    let s = (x - 1.0) / (x + 1.0);
    let series = 2.0 * s * (1.0 + s * s * (1.0 / 3.0 + s * s * (0.2 + s * s / 7.0)));
    let finite = select(log(x), series, abs(x - 1.0) < 0.25);
    return select(select(select(x, finite, is_finite(x)), -infinity(), x == 0.0), nan(), x < 0.0 || is_nan(x));
}

fn square_root(x: f32) -> f32 {
    return select(select(x, sqrt(x), is_finite(x)), nan(), x < 0.0);
}

// Into [−π, π], where `sin` and `cos` are accurate. 2π is in three parts, of which the first two multiply exactly.
fn reduced_angle(x: f32) -> f32 {
    let turns = round(x * 0.15915494);
    return fma(turns, -3.019916e-7, fma(turns, -0.0019350052, fma(turns, -6.28125, x)));
}

fn sine(x: f32) -> f32 {
    let angle = reduced_angle(x);
    let series = angle * (1.0 - angle * angle * (1.0 / 6.0 - angle * angle / 120.0));
    return select(nan(), select(sin(angle), series, abs(angle) < 0.2), is_finite(x));
}

fn cosine(x: f32) -> f32 {
    return select(nan(), cos(reduced_angle(x)), is_finite(x));
}

fn power(a: f32, b: f32) -> f32 {
    let magnitude = select(exponential(b * logarithm(abs(a))), 1.0, abs(a) == 1.0 && !is_nan(a));
    let signed = select(magnitude, -magnitude, a < 0.0 && fract(b * 0.5) == 0.5);
    let is_complex = a < 0.0 && is_finite(a) && is_finite(b) && fract(b) != 0.0;
    return select(select(signed, nan(), is_complex || (a < 0.0 && is_nan(b))), 1.0, !is_true(b));
}

fn integer_power(a: u32, b: u32) -> u32 {
    var result = 1u;
    var square = a;
    for (var bits = b; bits != 0u; bits >>= 1u) {
        result *= select(1u, square, bits % 2u == 1u);
        square *= square;
    }
    return result;
}
