// The rule of torch.optim.SGD. Its state is the velocity, which starts at the first step that has momentum.

struct Rule {
    lr: f32,
    weight_decay: f32,
    momentum: f32,
    share: f32,  // 1 − dampening
    is_nesterov: bool,
    is_first: bool,
}

fn rule_of(settings: vec4f, nesterov: vec4f, steps: u32) -> Rule {
    return Rule(settings.x, settings.y, settings.z, settings.w, nesterov.x != 0.0, steps == 1u);
}

fn has_state(rule: Rule) -> bool {
    return rule.momentum != 0.0;
}

// The new value, and then the new state.
fn updated(rule: Rule, value: f32, grad: f32, before: vec2f) -> vec3f {
    let slope = grad + rule.weight_decay * value;
    // The first step is not dampened.
    let speed = select(rule.momentum * before.x + rule.share * slope, slope, rule.is_first || !has_state(rule));
    let direction = select(speed, slope + rule.momentum * speed, rule.is_nesterov);
    return vec3f(value - rule.lr * direction, speed, 0.0);
}
