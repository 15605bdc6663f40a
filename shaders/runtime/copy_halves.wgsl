// WebGPU copies whole words, and a view of f16 may share its first or last word with other values.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    if index < params.count {
        destination_store(index, source_load(index));
    }
}
