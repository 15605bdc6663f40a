{# What the kernels that round activations share. A team of LANES invocations takes one token. It applies the norm's
   weight, and leaves the norm's other factor in `factors`, for the product's finished sums. #}
{{- use("lib/reduce.wgsl") }}
override WORKGROUP_SIZE: u32 = 256u;
override LANES: u32 = 256u;

// A team past the end repeats the last token, and stores the same bits.
fn team_token(workgroup: vec3u, local: u32) -> u32 {
    return min(group_index(workgroup) * (WORKGROUP_SIZE / LANES) + local / LANES, params.tokens - 1u);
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
