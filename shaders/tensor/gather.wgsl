// Rows by index. A source in several parts takes a dispatch for each, and the first also fills the rows that it lacks.
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 256u + local;
    if at / params.columns >= params.rows {
        return;
    }
    let row = indices_load(at / params.columns) - params.first_row;
    if row < params.table_rows {
        output_store(at, source_load(row * params.columns + at % params.columns){{ " + output_load(at)" if add }});
    }
{%- if missing %} else {
        output_store(at, {{ missing }});
    }
{%- endif %}
}
