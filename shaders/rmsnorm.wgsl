// RMSNorm over each row: s = input + pre_residual, and output = (s · inv_rms · weight + residual) · scale.
// With no weight it gives only the stats: inv_rms, and s if there is an output.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}

{% set load = "quad" if quads else "load" -%}
alias Values = {{ "vec4f" if quads else "f32" }};

fn summed(at: u32) -> Values {
    return input_{{ load }}(at){% if pre_residual %} + pre_residual_{{ load }}(at){% endif %};
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = team_row(workgroup, local);
    let width = params.columns{{ " / 4u" if quads }};
    let first = min(row, params.rows - 1u) * width;

    var squares = vec4f();
    for (var i = local % LANES; i < width; i += LANES) {
        let value = summed(first + i);
        squares{{ "" if quads else ".x" }} += value * value;
    }
    let total = dot(team_sum(squares, local), vec4f(1.0));
    let factor = inverseSqrt(total / f32(params.columns) + params.eps);
    if row >= params.rows {
        return;
    }
{%- if inv_rms %}
    if local % LANES == 0u {
        inv_rms_store(row, factor);
    }
{%- endif %}
{%- if output %}
    for (var i = local % LANES; i < width; i += LANES) {
        var value = summed(first + i);
    {%- if weight %}
        value = value * factor * (weight_{{ load }}(i) + params.weight_offset);
    {%- endif %}
    {%- if residual %}
        value += residual_{{ load }}(first + i);
    {%- endif %}
        output_store{{ "_quad" if quads }}(first + i, value * params.scale);
    }
{%- endif %}
}
