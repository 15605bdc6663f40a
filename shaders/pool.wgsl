// One vector for each text, from its tokens'. An invocation takes one column of one text. Tokens that are over a
// binding take several dispatches, and each goes on from the result of the one before.
{{ use("lib/lowest.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    if index / params.columns >= params.count {
        return;
    }
    let text = texts_quad(index / params.columns);
    let first = {{ "text.z - 1u" if mode == "lasttoken" else "text.y" }};
    let end = {{ "first + 1u" if mode == "cls" else "text.z" }};
    let count = f32(end - first);
    let column = index % params.columns;
    let at = index / params.columns * params.stride + column;
    var result = select(output_load(at), {{ "LOWEST" if mode == "max" else "0.0" }}, params.first_token == 0u);
    for (var token = max(first, params.first_token); token < min(end, params.end_token); token++) {
        let value = input_load((token - params.first_token) * params.columns + column);
{%- if mode == "max" %}
        result = maximum(result, value);{{ use("lib/math.wgsl") }}
{%- elif mode == "weightedmean" %}
        result += value * f32(token - text.x + 1u) * 2.0 / (count * f32(first + end + 1u - 2u * text.x));
{%- else %}
        result += value / {{ "sqrt(count)" if mode == "mean_sqrt_len_tokens" else "count" }};
{%- endif %}
    }
    output_store(at, result);
}
