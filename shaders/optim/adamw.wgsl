// The rule of torch.optim.AdamW. Its state is the averages of the slope and of its square.

struct Rule {
    lr: f32,
    eps: f32,
    decay: f32,  // lr · weight decay
    rates: vec2f,  // 1 − beta
    unbiasing: vec2f,  // 1 / (1 − beta^steps)
}

// 1 − exp(x). The series keeps the digits that the subtraction would lose in the first steps.
fn corrections(x: vec2f) -> vec2f {
    let series = -x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x / 120.0))));
    return select(1.0 - exp(max(x, vec2f(-80.0))), series, x > vec2f(-0.12));
}

// `betas` has 1 − beta and then ln(beta), for both betas.
fn rule_of(settings: vec4f, betas: vec4f, steps: u32) -> Rule {
    return Rule(settings.x, settings.y, settings.z, betas.xy, 1.0 / corrections(f32(steps) * betas.zw));
}

fn has_state(rule: Rule) -> bool {
    return true;
}

// The new value, and then the new state.
fn updated(rule: Rule, value: f32, slope: f32, before: vec2f) -> vec3f {
    let moments = before + (vec2f(slope, slope * slope) - before) * rule.rates;
    let unbiased = moments * rule.unbiasing;
    return vec3f(value - value * rule.decay - rule.lr * unbiased.x / (sqrt(unbiased.y) + rule.eps), moments);
}
