// Values for matrix units, which take f16. A shader that uses this must enable f16.

fn pack_halves(first: vec4f, second: vec4f) -> vec4u {
    return vec4u(bitcast<vec2u>(vec4h(first)), bitcast<vec2u>(vec4h(second)));
}

fn largest_of(values: vec4f) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

// A power of two that brings this magnitude to between 2¹⁴ and 2¹⁵, and its inverse.
fn half_scale(largest: f32) -> vec2f {
    let inverse_exponent = clamp((bitcast<u32>(largest) >> 23u) & 255u, 15u, 254u) - 14u;
    return bitcast<vec2f>(vec2u(254u - inverse_exponent, inverse_exponent) << vec2u(23u));
}
