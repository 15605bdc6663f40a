// The parts of a softmax whose largest score is found along the way.
{{- use("lib/math.wgsl") }}
{{- use("lib/lowest.wgsl") }}

// exp(x) for x ≤ 0, which is exactly 0 for −∞ and keeps a NaN on every driver.
fn decay(x: vec4f) -> vec4f {
    let finite = select(exp(clamp(x, vec4f(-87.0), vec4f())), vec4f(), x < vec4f(-87.0));
    return select(finite, x, (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
}

// A row that sees nothing has a total of 0, and gives zeros. Any other has at least 1, or NaN.
fn reciprocal(total: vec4f) -> vec4f {
    return select(1.0 / total, vec4f(), bitcast<vec4u>(total) == vec4u());
}
