// Pooling and interpolation along the middle axis of [outer, length, inner]. A table lists the rows of the source that
// each row of the output takes, each with a weight. A large source or a long list takes several dispatches.
//   sum      adds up the weighted rows.
//   max      keeps the largest value, and its row in `winners`. The first of equals wins, and so does the last NaN.
//   unpool   is the gradient of max. It adds up only the rows whose winner is the output's own row.
{{- use("lib/math.wgsl") }}

const NO_ROW = 0xffffffffu;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 256u + local;
    let inner = index % params.inner;
    let row = index / params.inner % params.rows;
    let outer = index / params.inner / params.rows;
    if outer >= params.outer {
        return;
    }
    let at = outer * params.output_outer + row * params.output_rows + inner;
    var result = {{ "-infinity()" if kind == "max" else "0.0" }};
    var winner = NO_ROW;
    if params.continues != 0u {
        result = output_load(at);
    {%- if kind == "max" %}
        winner = {{ "winners_load(at)" if winners else "0u" }};
    {%- endif %}
    }
    for (var tap = 0u; tap < params.taps; tap++) {
        let entry = row * params.table_rows + 2u * tap;
        let source_row = table_load(entry);
        if source_row - params.first_source_row < params.source_length {
            let source_at = outer * params.source_outer + (source_row - params.first_source_row) * params.source_rows + inner;
            let value = source_load(source_at);
        {%- if kind == "max" %}
            if winner == NO_ROW || is_nan(value) || (value > result && !is_nan(result)) {
                result = value;
                winner = source_row;
            }
        {%- elif kind == "unpool" %}
            result += select(0.0, value, winners_load(source_at) == params.first_row + row);
        {%- else %}
            result += value * bitcast<f32>(table_load(entry + 1u));
        {%- endif %}
        }
    }
    output_store(at, result);
{%- if kind == "max" and winners %}
    winners_store(at, winner);
{%- endif %}
}
