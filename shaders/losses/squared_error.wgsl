// Each element's share of the mean squared error, and its gradient.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i < params.count {
        let difference = input_load(i) - wanted_load(i);
        shares_store(i, difference * difference * params.scale);
        grad_store(i, 2.0 * difference * params.scale);
    }
}
