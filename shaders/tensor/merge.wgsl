// Merges each two neighbouring sorted runs of a row, and keeps the start of the result.
// An invocation takes one value. Its new place is its place in its own run, plus the values of the other run that precede it.
{{- use("lib/order.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 64u + local;
    let row = at / params.length;
    if row >= params.rows {
        return;
    }
    let column = at % params.length;
    let value = values_load(at);
    let key = key_of(value);
    let run = column / params.run;
    let other = min((run ^ 1u) * params.run, params.length);
    var low = other;
    var high = min(other + params.run, params.length);
    while low < high {
        let middle = (low + high) / 2u;
        let theirs = key_of(values_load(row * params.length + middle));
        if theirs > key || (theirs == key && middle < column) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    let place = column % params.run + low - other;
    if place < params.kept {
        let merged = row * params.sorted_length + run / 2u * params.kept + place;
        sorted_values_store(merged, value);
        sorted_indices_store(merged, {{ "indices_load(at)" if indices else "i32(column)" }});
    }
}
