// RMSNorm over each row: s = input + pre_residual, and output = (s · inv_rms · weight + residual) · scale.
// A lane takes four steps at once, so that their loads are in flight together.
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
    for (var step = local % LANES; step < width; step += 4u * LANES) {
    {%- for n in range(4) %}
        let value{{ n }} = select(Values(0.0), summed(first + min(step + {{ n }}u * LANES, width - 1u)), step + {{ n }}u * LANES < width);
        squares{{ "" if quads else ".x" }} += value{{ n }} * value{{ n }};
    {%- endfor %}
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
    for (var step = local % LANES; step < width; step += 4u * LANES) {
    {#- All four are loaded before any is stored: a compiler will not move a load past a store. #}
    {%- for n in range(4) %}
        let i{{ n }} = step + select(0u, {{ n }}u * LANES, step + {{ n }}u * LANES < width);  // past the end, the first again
        var value{{ n }} = summed(first + i{{ n }});
        {%- if weight %}
        value{{ n }} = value{{ n }} * factor * (weight_{{ load }}(i{{ n }}) + params.weight_offset);
        {%- endif %}
        {%- if residual %}
        value{{ n }} += residual_{{ load }}(first + i{{ n }});
        {%- endif %}
        value{{ n }} *= params.scale;
    {%- endfor %}
    {%- for n in range(4) %}
        output_store{{ "_quad" if quads }}(first + i{{ n }}, value{{ n }});
    {%- endfor %}
    }
{%- endif %}
}
