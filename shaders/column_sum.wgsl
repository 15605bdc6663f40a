// Sums down the columns, over blocks of rows; the caller sums the blocks likewise.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let first = index / params.columns * params.block_rows;
    if first >= max(params.rows, 1u) {
        return;
    }
    var sum = 0.0;
    for (var row = first; row < min(first + params.block_rows, params.rows); row++) {
        sum += values_load(row * params.columns + index % params.columns);
    }
    output_store(index, sum);
}
