// Rows of a packed weight as floats, each padded to whole runs. An invocation decodes one run.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let runs = (params.table_columns + 31u) / 32u;
    if index / runs >= params.table_rows {
        return;
    }
    let packed = table_load(index / runs, index % runs);
    let scales = table_scales(packed);
{%- for quad in range(8) %}
    output_store_quad(8u * index + {{ quad }}u, table_values(packed, scales, {{ quad }}u));
{%- endfor %}
}
