// One step of torch.optim.Rprop. Signs are taken from bits: drivers differ on NaN, and flush subnormals to zero.

// 0 for zero and for NaN, as in PyTorch.
fn sign_of(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffffffu;
    return select(select(1.0, -1.0, bits != magnitude), 0.0, magnitude == 0u || magnitude > 0x7f800000u);
}

// The magnitude times 2^75, and at most 2^76.
fn magnified(bits: u32) -> f32 {
    let magnitude = min(bits & 0x7fffffffu, 0x40000000u);
    return select(bitcast<f32>(magnitude + (75u << 23u)), f32(i32(magnitude)) * 0x1p-74f, magnitude < 0x800000u);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.count {
        return;
    }
    let now = bitcast<u32>(grad_load(i));
    let before = bitcast<u32>(prev_grad_load(i));
    // The sign of their f32 product, which is 0 where that is under half the smallest subnormal, 2^-150.
    let sizes = vec2f(magnified(now), magnified(before));
    let agreement = select(0.0, sign_of(now) * sign_of(before), min(min(sizes.x, sizes.y), 2.0) * max(sizes.x, sizes.y) > 1.0);

    let factor = select(select(1.0, params.eta_minus, agreement < 0.0), params.eta_plus, agreement > 0.0);
    let step = clamp(step_size_load(i) * factor, params.step_min, params.step_max);
    let counted = select(now, 0u, agreement < 0.0);
    step_size_store(i, step);
    values_store(i, values_load(i) - sign_of(counted) * step);
    prev_grad_store(i, bitcast<f32>(counted));
}
