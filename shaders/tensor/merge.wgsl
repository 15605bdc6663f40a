// Merges each two neighbouring runs of a row, which are sorted from the largest key down, and keeps the start of the result.
// An invocation takes one key. Its new place is its place in its own run, plus the keys of the other run that precede it.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 64u + local;
    let row = at / params.length;
    if row >= params.rows {
        return;
    }
    let column = at % params.length;
    let key = keys_load(at);
    let run = column / params.run;
    let other = min((run ^ 1u) * params.run, params.length);
    var low = other;
    var high = min(other + params.run, params.length);
    while low < high {
        let middle = (low + high) / 2u;
        let theirs = keys_load(row * params.length + middle);
        if theirs > key || (theirs == key && middle < column) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    let place = column % params.run + low - other;
    if place < params.merged_run {
        let merged = row * params.merged_length + run / 2u * params.merged_run + place;
        merged_keys_store(merged, key);
        merged_indices_store(merged, {{ "indices_load(at)" if indices else "i32(column)" }});
    }
}
