// The rule of torch.optim.Rprop. Its state is the previous slope and the step size.
// Signs are taken from bits: drivers differ on NaN, and flush subnormals to zero.

struct Rule {
    eta_plus: f32,
    eta_minus: f32,
    step_min: f32,
    step_max: f32,
}

fn rule_of(settings: vec4f, unused: vec4f, steps: u32) -> Rule {
    return Rule(settings.x, settings.y, settings.z, settings.w);
}

fn has_state(rule: Rule) -> bool {
    return true;
}

// 0 for zero and for NaN, as in PyTorch.
fn sign_of(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffffffu;
    return select(select(1.0, -1.0, bits != magnitude), 0.0, (magnitude == 0u) | (magnitude > 0x7f800000u));
}

// The magnitude times 2^75, and at most 2^76.
fn magnified(bits: u32) -> f32 {
    let magnitude = min(bits & 0x7fffffffu, 0x40000000u);
    return select(bitcast<f32>(magnitude + (75u << 23u)), f32(i32(magnitude)) * 0x1p-74f, magnitude < 0x800000u);
}

// The new value, and then the new state.
fn updated(rule: Rule, value: f32, slope: f32, state: vec2f) -> vec3f {
    let now = bitcast<u32>(slope);
    let before = bitcast<u32>(state.x);
    // The sign of their f32 product, which is 0 where that is under half the smallest subnormal, 2^-150.
    let smaller = min(min(magnified(now), magnified(before)), 2.0);
    let larger = max(magnified(now), magnified(before));
    let agreement = select(0.0, sign_of(now) * sign_of(before), smaller * larger > 1.0);

    let flipped = agreement < 0.0;
    let factor = select(select(1.0, rule.eta_minus, flipped), rule.eta_plus, agreement > 0.0);
    let counted = select(now, 0u, flipped);
    let step_size = clamp(state.y * factor, rule.step_min, rule.step_max);
    return vec3f(value - sign_of(counted) * step_size, bitcast<f32>(counted), step_size);
}
