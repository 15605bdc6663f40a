// Adapters do not report their true subgroup size, so a shader is asked.
@compute @workgroup_size(128)
fn main(@builtin(subgroup_size) width: u32, @builtin(local_invocation_index) local: u32) {
    let count = subgroupAdd(1u);
    if local == 0u {
        size[0] = min(width, count);
    }
}
