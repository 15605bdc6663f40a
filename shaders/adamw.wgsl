// One step of torch.optim.AdamW. The settings are (lr, eps, lr · weight decay, 0), then 1 − beta and ln(beta) for both betas.

// 1 − beta^steps. The series keeps the digits that the subtraction would lose in the first steps.
fn corrections(x: vec2f) -> vec2f {
    let series = -x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x / 120.0))));
    return select(1.0 - exp(max(x, vec2f(-80.0))), series, x > vec2f(-0.12));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.count {
        return;
    }
    let rates = settings_quad(0u);
    let betas = settings_quad(1u);
    let slope = grad_load(i);
    let before = vec2f(average_load(i), squares_load(i));
    let moments = before + (vec2f(slope, slope * slope) - before) * betas.xy;
    let unbiased = moments / corrections(f32(steps_load(0u)) * betas.zw);
    let value = values_load(i);
    values_store(i, value - value * rates.z - rates.x * unbiased.x / (sqrt(unbiased.y) + rates.y));
    average_store(i, moments.x);
    squares_store(i, moments.y);
}
