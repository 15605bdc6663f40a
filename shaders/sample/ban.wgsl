// Tokens that the checkpoint never wants drawn, or not among a sequence's first draws. A ban is (token, draws).
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let row = index / params.count;
    let ban = 2u * (index % params.count);
    if row < params.rows && settings_quad(2u * row).z < bans_load(ban + 1u) {
        logits_store(row * params.vocabulary + bans_load(ban), -infinity());
    }
}
