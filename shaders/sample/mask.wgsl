// Bans each token whose bit is 0. An invocation takes one word of a row's mask.
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let words = (params.vocabulary + 31u) / 32u;
    if index >= params.rows * words {
        return;
    }
    for (var banned = ~masks_load(index); banned != 0u; banned &= banned - 1u) {
        let token = index % words * 32u + firstTrailingBit(banned);
        if token < params.vocabulary {
            logits_store(index / words * params.vocabulary + token, -infinity());
        }
    }
}
