// exp overflows at 89 and some drivers' tanh at 45, so both only ever see a bounded argument.

fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

fn safe_tanh(x: f32) -> f32 {
    // The series keeps the relative accuracy near 0 that a tanh built from exp loses.
    let series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0)));
    return select(tanh(clamp(x, -15.0, 15.0)), series, abs(x) < 0.1 || is_nan(x));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// The tanh form: 0.5 · (1 + tanh(u)) is sigmoid(2u).
fn gelu_argument(x: f32) -> f32 {
    let bounded = clamp(x, -20.0, 20.0);
    return 1.5957691216 * (bounded + 0.044715 * bounded * bounded * bounded);
}

fn gelu(x: f32) -> f32 {
    return x * sigmoid(gelu_argument(x));
}

// The standard normal distribution, from Abramowitz and Stegun's formula 26.2.17. It is within 1e-7.
fn normal_density(x: f32) -> f32 {
    let bounded = min(abs(x), 20.0);
    return 0.39894228 * exp(-0.5 * bounded * bounded);
}

fn normal_distribution(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let tail = normal_density(x) * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    return select(1.0 - tail, tail, x < 0.0);
}

fn gelu_erf(x: f32) -> f32 {
    return x * normal_distribution(x);
}

// gpt-oss's. The gate has only an upper limit.
fn clamped_swiglu(gate: f32, up: f32, alpha: f32, limit: f32) -> f32 {
    let bounded = min(gate, limit);
    let value = bounded * sigmoid(alpha * bounded) * (clamp(up, -limit, limit) + 1.0);
    return select(value, gate + up, is_nan(gate + up));
}

fn sigmoid_slope(x: f32) -> f32 {
    return sigmoid(x) * sigmoid(-x);
}

fn silu_slope(x: f32) -> f32 {
    return sigmoid(x) * (1.0 + x * sigmoid(-x));
}

fn gelu_slope(x: f32) -> f32 {
    let bounded = clamp(x, -20.0, 20.0);
    let argument_slope = 1.5957691216 * (1.0 + 0.134145 * bounded * bounded);
    return sigmoid(gelu_argument(x)) * (1.0 + bounded * argument_slope * sigmoid(-gelu_argument(x)));
}

fn gelu_erf_slope(x: f32) -> f32 {
    return normal_distribution(x) + x * normal_density(x);
}

// For the gate, and for the up projection. Past a limit the slope is 0.
fn clamped_swiglu_slopes(gate: f32, up: f32, alpha: f32, limit: f32) -> vec2f {
    let bounded = min(gate, limit);
    let gate_slope = silu_slope(alpha * bounded) * (clamp(up, -limit, limit) + 1.0);
    let up_slope = bounded * sigmoid(alpha * bounded);
    let slopes = vec2f(select(0.0, gate_slope, gate <= limit), select(0.0, up_slope, abs(up) <= limit));
    return select(slopes, vec2f(gate + up), is_nan(gate + up));
}

// Drivers fold x != x to false.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
