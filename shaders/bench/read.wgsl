// The read bandwidth: neighbouring invocations load neighbouring 16 bytes, 64 times each.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    var sum = vec4u();
    for (var i = 0u; i < 64u; i += 8u) {
        let first = (group_index(workgroup) * 64u + i) * 256u + local;
        sum += {% for j in range(8) %}words[first + {{ 256 * j }}u]{{ ";" if loop.last else " + " }}{% endfor %}
    }
    sums[group_index(workgroup) * 256u + local] = sum.x + sum.y + sum.z + sum.w;
}
