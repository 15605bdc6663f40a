// What happens to a finished sum of a matrix product.
{{- use("lib/activations.wgsl") }}
{%- if "routes" in bindings %}

var<private> expert: u32;  // the workgroup's
{%- endif %}

// `sums` has the gate's in .x and the up projection's in .y; a plain product uses only .x.
fn finish(token: u32, column: u32, sums: vec2f, squares: f32) {
{%- if inv_rms %}
    let products = sums * inv_rms_load(token);
{%- elif "norm_weight" in bindings %}
    let products = sums * inverseSqrt(squares / f32(params.columns) + params.eps);
{%- else %}
    let products = sums;
{%- endif %}
{%- if bias %}
    let bias_at = {{ "expert" if "routes" in bindings else "token" }} * params.bias_stride + column;
    let biased = products + vec2f({{ "bias_load(2u * bias_at), bias_load(2u * bias_at + 1u)" if gated else "bias_load(bias_at)" }});
{%- else %}
    let biased = products;
{%- endif %}
{%- if activation == "clamped_swiglu" %}
    output_store(token * params.output_stride + column, clamped_swiglu(biased.x, biased.y, params.alpha, params.limit));
{%- else %}
    var value = {{ activation or "" }}(biased.x);
{%- if gated %}
    value *= biased.y;
{%- elif multiplier %}
    value *= multiplier_load(token * params.multiplier_stride + column);
{%- endif %}
    value *= params.alpha;
{%- if soft_limit %}
    value = params.limit * safe_tanh(value / params.limit);
{%- else %}
    if params.limit > 0.0 && !is_nan(value) {
        value = clamp(value, -params.limit, params.limit);
    }
{%- endif %}
    let at = token * params.output_stride + column;
{%- if residual %}
    value += residual_load(at);
{%- endif %}
{%- if accumulate %}
    value += output_load(at);
{%- endif %}
    output_store(at, value);
{%- endif %}
}
