// Rows by index. A source in several parts takes a dispatch for each, and the first also fills the rows that it lacks.
// With `batched`, the same rows are taken from each of several matrices.
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 256u + local;
    let output_row = at / params.columns;
    if output_row >= params.matrices * params.rows {
        return;
    }
    let matrix = {{ "output_row / params.rows" if batched else "0u" }};
    let row = indices_load(output_row - matrix * params.rows) - params.first_row;
    if row < params.table_rows {
        let value = source_load((matrix * params.table_rows + row) * params.columns + at % params.columns);
        output_store(at, value{{ " + output_load(at)" if add }});
    }
{%- if missing %} else {
        output_store(at, {{ missing }});
    }
{%- endif %}
}
