// What every schedule of the matrix product shares: how activations are loaded, what happens to a finished sum, and
// which weight a workgroup belongs to. A schedule supplies TOKENS, GROUP_ROWS and one `product_N` for each entry of
// `products`: the gate and up pair of an FFN, or each of up to three weights whose outputs lie side by side.
{{- use("lib/activations.wgsl") }}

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

// `sums` has the gate's in .x and the up projection's in .y; a plain product uses only .x.
fn finish(token: u32, column: u32, sums: vec2f, squares: f32) {
{%- if inv_rms %}
    let products = sums * inv_rms_load(token);
{%- elif norm_weight %}
    let products = sums * inverseSqrt(squares / f32(params.columns) + params.eps);
{%- else %}
    let products = sums;
{%- endif %}
    var value = products.x{% if bias %} + bias_load(column){% endif %};
{%- if activation %}
    value = {{ activation }}(value);
{%- endif %}
{%- if gated %}
    value *= products.y;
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
}

// The same for a whole workgroup, so barriers may depend on it.
struct Tile {
    token: u32,   // the workgroup's first
    row: u32,     // likewise, within its weight
    column: u32,  // of the output, for the weight's row 0
    subgroup_size: u32,
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(local_invocation_index) local: u32,
{%- if subgroups %}
    @builtin(subgroup_size) subgroup_size: u32,
{%- endif %}
) {
    // Neighbouring workgroups share rows, so that the weights are read from memory once.
    let token_tiles = (params.tokens + TOKENS - 1u) / TOKENS;
    let token = group_index(workgroup) % token_tiles * TOKENS;
    var row = group_index(workgroup) / token_tiles * GROUP_ROWS;
    var column = 0u;
{%- for weights in products %}
    if row < params.{{ weights[0] }}_rows {
        product_{{ loop.index0 }}(Tile(token, row, column, {{ "subgroup_size" if subgroups else "1u" }}), local);
        return;
    }
    {%- if not loop.last %}
    row -= (params.{{ weights[0] }}_rows + GROUP_ROWS - 1u) / GROUP_ROWS * GROUP_ROWS;
    column += params.{{ weights[0] }}_rows;
    {%- endif %}
{%- endfor %}
}
