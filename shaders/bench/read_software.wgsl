// The read bandwidth of a software adapter, whose gathers are far slower than its memory: one word of every 64 bytes.

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) workgroup: vec3u) {
    var sum = 0u;
    for (var i = 0u; i < 16384u; i += 32u) {
        let first = group_index(workgroup) * 16384u + i;
        sum += {% for j in range(8) %}words[first + {{ 4 * j }}u].x{{ ";" if loop.last else " + " }}{% endfor %}
    }
    sums[group_index(workgroup)] = sum;
}
