// One step of torch.optim.SGD. The settings are (lr, weight decay, momentum, 1 − dampening), then 1 for Nesterov's form.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.count {
        return;
    }
    let rates = settings_quad(0u);
    let momentum = rates.z;
    let value = values_load(i);
    var slope = grad_load(i) + rates.y * value;
    if momentum != 0.0 {
        // The first step is not dampened.
        let speed = select(momentum * velocity_load(i) + rates.w * slope, slope, steps_load(0u) == 1u);
        velocity_store(i, speed);
        slope = select(speed, slope + momentum * speed, settings_quad(1u).x != 0.0);
    }
    values_store(i, value - rates.x * slope);
}
