// NumPy's simplest functions of one or two numbers. WGSL leaves NaN and infinities to the driver, so these test bits.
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

fn square_root(x: f32) -> f32 {
    return select(select(x, sqrt(x), is_finite(x)), nan(), x < 0.0);
}
