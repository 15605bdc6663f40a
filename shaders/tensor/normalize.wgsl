// Softmax, log-softmax or LayerNorm of each row. A lane takes four steps at once, so that their loads are in flight together.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}
{{- use("lib/math.wgsl") }}
{{- use("lib/lowest.wgsl") }}
{{- use("lib/exponentials.wgsl") if kind == "log_softmax" }}

const PARTS = {{ "vec4f(1.0)" if quads else "vec4f(1.0, 0.0, 0.0, 0.0)" }};  // a ragged row is taken a value at a time

{% for name in bindings if name not in ("output", "means") %}
fn {{ name }}_at(at: u32) -> vec4f {
    return {{ name ~ "_quad(at)" if quads else "vec4f(" ~ name ~ "_load(at))" }};
}
{% endfor %}

{% if kind == "layer_norm" -%}
// The mean, and 1 / √variance. Welford's update loses nothing to a mean that is far from zero.
fn statistics(first: u32, width: u32, local: u32) -> vec2f {
    var count = 0.0;
    var mean = vec4f();
    var squares = vec4f();
    for (var step = local % LANES; step < width; step += 4u * LANES) {
    {%- for n in range(4) %}
        let value{{ n }} = input_at(first + min(step + {{ n }}u * LANES, width - 1u));
    {%- endfor %}
    {%- for n in range(4) %}
        let change{{ n }} = select(vec4f(), value{{ n }} - mean, step + {{ n }}u * LANES < width);
        count += f32(step + {{ n }}u * LANES < width);
        mean += change{{ n }} * (1.0 / count);
        squares += change{{ n }} * (value{{ n }} - mean);
    {%- endfor %}
    }
    let whole = dot(team_sum(mean * count, local), PARTS) / f32(params.columns);
    let variance = dot(team_sum(squares + count * (mean - whole) * (mean - whole), local), PARTS) / f32(params.columns);
    return vec2f(whole, inverseSqrt(variance + params.eps));
}
{%- else -%}
// The largest value, and the sum of the exponentials below it: its inverse, or its logarithm.
fn statistics(first: u32, width: u32, local: u32) -> vec2f {
    var largest = LOWEST;
    var sums = vec4f();
    for (var step = local % LANES; step < width; step += 4u * LANES) {
    {%- for n in range(4) %}
        let value{{ n }} = input_at(first + min(step + {{ n }}u * LANES, width - 1u));
    {%- endfor %}
        let most = max(max(value0, value1), max(value2, value3));
        let before = largest;
        largest = max(largest, max(max(most.x, most.y), max(most.z, most.w)));
        sums *= exp(before - largest);
    {%- for n in range(4) %}
        sums += select(vec4f(), exp(value{{ n }} - largest), step + {{ n }}u * LANES < width);
    {%- endfor %}
    }
    let whole = team_max(vec4f(largest), local).x;
    let total = dot(team_sum(sums * exp(largest - whole), local), PARTS);
    return vec2f(whole, select(nan(), {{ "1.0 / total" if kind == "softmax" else "logarithm(total)" }}, total > 0.0 && is_finite(total)));
}
{%- endif %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = team_row(workgroup, local);
    let width = params.columns{{ " / 4u" if quads }};
    let first = min(row, params.rows - 1u) * width;
    let found = statistics(first, width, local);
{%- if means %}
    if local % LANES == 0u && row < params.rows {
        means_store(row, found.x);
    }
{%- endif %}
    for (var step = local % LANES; step < width && row < params.rows; step += 4u * LANES) {
    {%- for n in range(4) %}
        let i{{ n }} = step + select(0u, {{ n }}u * LANES, step + {{ n }}u * LANES < width);  // past the end, the first again
        let centered{{ n }} = input_at(first + i{{ n }}) - found.x;
        {%- if kind == "layer_norm" %}
        let result{{ n }} = centered{{ n }} * found.y{% if weight %} * weight_at(i{{ n }}){% endif %}{% if bias %} + bias_at(i{{ n }}){% endif %};
        {%- else %}
        let result{{ n }} = {{ "exp(centered%d) * found.y" % n if kind == "softmax" else "centered%d - found.y" % n }};
        {%- endif %}
    {%- endfor %}
    {%- for n in range(4) %}
        output_store{{ "_quad" if quads }}(first + i{{ n }}, result{{ n }}{{ "" if quads else ".x" }});
    {%- endfor %}
    }
}
