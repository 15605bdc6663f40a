{# What the kernels that round activations share. A workgroup takes one token. It applies the norm's
   weight, and leaves the norm's other factor in `factors`, for the product's finished sums. #}
{{- use("lib/reduce.wgsl") }}
const WORKGROUP_SIZE = 128u;
const LANES = WORKGROUP_SIZE;

// A workgroup past the end repeats the last token, and stores the same bits.
fn token_of(workgroup: vec3u) -> u32 {
    return min(group_index(workgroup), params.tokens - 1u);
}

// `squares` is this invocation's share of the token's sum of squares.
fn norm_factor(token: u32, squares: vec4f, local: u32) -> f32 {
{%- if inv_rms %}
    return inv_rms_load(token);
{%- elif norm_weight %}
    return inverseSqrt(dot(team_sum(squares, local), vec4f(1.0)) / f32(params.columns) + params.eps);
{%- else %}
    return 1.0;
{%- endif %}
}
{% include "matmul/input.wgsl" %}
