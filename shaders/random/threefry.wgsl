// Threefry-2x32-20 of each pair of counters.
{{- use("lib/threefry.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i < params.count {
        let words = threefry(vec2u(key_load(0u), key_load(1u)), vec2u(counter0_load(i), counter1_load(i)));
        output0_store(i, words.x);
        output1_store(i, words.y);
    }
}
