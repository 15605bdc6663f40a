// The yardstick for kernels that only move data.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i < params.quads {
        output[i] = input[i];
    }
}
