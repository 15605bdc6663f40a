// Rows of a table, decoded and scaled. A table in several parts takes a dispatch for each, which fills its own tokens.
// The first also fills the others with NaN, which is what is left of an id that is out of range.
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let columns = params.table_columns;
    let quads = (columns + 3u) / 4u;
    let index = group_index(workgroup) * 64u + local;
    let token = index / quads;
    if token >= params.tokens {
        return;
    }
    var id = ids_load(token);
{%- if drawn %}
    if id >= 0x80000000u {  // it stands for a token that the host has not read yet
        id = drawn_load(id - 0x80000000u);
    }
{%- endif %}
    let row = id - params.first_row;
    if row >= params.table_rows && params.first_row > 0u {
        return;
    }
    let values = select(vec4f(nan()), table_quad(min(row, params.table_rows - 1u), index % quads) * params.scale, row < params.table_rows);
    let column = index % quads * 4u;
{%- for i in range(4) %}
    if column + {{ i }}u < columns {
        output_store(token * columns + column + {{ i }}u, values[{{ i }}]);
    }
{%- endfor %}
}
