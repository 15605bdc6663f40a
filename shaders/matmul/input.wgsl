// How a matrix product loads its activations.

// Four activations, and zeros past the end of the row: the next row's values may not be finite.
fn input_at(token: u32, quad: u32) -> vec4f {
{%- if aligned %}
    return input_quad(token * (params.token_stride / 4u) + quad);
{%- else %}
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let at = token * params.token_stride + min(columns, vec4u(params.columns - 1u)) * params.column_stride;
    let values = vec4f(input_load(at.x), input_load(at.y), input_load(at.z), input_load(at.w));
    return select(vec4f(), values, columns < vec4u(params.columns));
{%- endif %}
}

// RMSNorm's weight. Its other factor is one number a token, so that is applied to the finished sum.
fn norm_at(quad: u32) -> vec4f {
{%- if not norm_weight %}
    return vec4f(1.0);
{%- elif aligned %}
    return norm_weight_quad(quad) + params.norm_offset;
{%- else %}
    let at = min(quad * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(params.columns - 1u));
    let values = vec4f(norm_weight_load(at.x), norm_weight_load(at.y), norm_weight_load(at.z), norm_weight_load(at.w));
    return values + params.norm_offset;
{%- endif %}
}
