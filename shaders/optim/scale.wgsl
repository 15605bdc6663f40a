// Scales gradients as torch.nn.utils.clip_grad_norm_ does, a workgroup for each tile. With no input it works in place.
{{- use("lib/math.wgsl") }}

override WORKGROUP_SIZE: u32 = 256u;
const TILE = 2048u;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let factor = minimum(params.max_norm / (norm_load(0u) + 1e-6), 1.0);
    let first = group_index(workgroup) * TILE;
    let end = min(first + TILE, params.count);
    for (var i = first + local; i < end; i += WORKGROUP_SIZE) {
        output_store(i, {{ "input" if input else "output" }}_load(i) * factor);
    }
}
