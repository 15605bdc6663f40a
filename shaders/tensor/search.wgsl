// A binary search: how many keys of a sorted table come before each query. With no queries, each is its own index, in u32.
// A table in several parts takes a dispatch for each, and their counts add up.
{{- use("lib/order.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 64u + local;
    if at >= params.count {
        return;
    }
    let query = {{ "key_of(queries_load(at))" if queries else "params.first + at" }};
    var low = 0u;
    var high = params.length;
    while low < high {
        let middle = (low + high) / 2u;
        let key = {{ "key_of(table_load(middle))" if queries else "table_load(middle)" }};
        if key < query || (key == query && params.counts_equal != 0u) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    if params.adds != 0u {
        low += u32(output_load(at));
    }
    output_store(at, i32(low));
}
