// RMSNorm's gradients. With g = grad_output · weight and r = inv_rms, the input's is r · (g − input · r² · mean(g · input)),
// and the weight's is the sum over the rows of grad_output · input · r.
// A workgroup takes a few rows, and an invocation some columns of them all: first for the means, and then, with the rows
// still in a cache, for the gradients. That leaves the sum over the workgroups to tensor/reduce.wgsl.
// LayerNorm's come with `centers`, the rows' means. They are taken off the input, and mean(g) is taken off g.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(true) }}
{% set load, store = ("quad", "store_quad") if quads else ("load", "store") %}
const ROWS = {{ block_rows }}u;
alias Values = {{ "vec4f" if quads else "f32" }};

fn total(values: Values) -> f32 {
    return {{ "values.x + values.y + values.z + values.w" if quads else "values" }};
}

{% macro load_column() -%}
        let scale = {{ "weight_%s(i) + params.weight_offset" % load if weight else "1.0" }};
    {%- for r in range(block_rows) %}
        let x{{ r }} = input_{{ load }}(first{{ r }} + i){{ " - center%d" % r if centers }};
        let grad{{ r }} = grad_output_{{ load }}(first{{ r }} + i);
    {%- endfor %}
{%- endmacro -%}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let block = group_index(workgroup);
    if block * ROWS >= params.rows {
        return;
    }
    let count = params.rows - block * ROWS;
    let width = params.columns{{ " / 4u" if quads }};
{%- for r in range(block_rows) %}
    let first{{ r }} = (block * ROWS + min({{ r }}u, count - 1u)) * width;  // past the end, the last row again
    var sums{{ r }} = vec2f();
    {%- if centers %}
    let center{{ r }} = centers_load(block * ROWS + min({{ r }}u, count - 1u));
    var grad_sum{{ r }} = 0.0;
    {%- endif %}
{%- endfor %}

    for (var i = local; i < width; i += WORKGROUP_SIZE) {
        {{ load_column() }}
    {%- for r in range(block_rows) %}
        sums{{ r }} += vec2f(total(x{{ r }} * x{{ r }}), total(grad{{ r }} * scale * x{{ r }}));
        {%- if centers %}
        grad_sum{{ r }} += total(grad{{ r }} * scale);
        {%- endif %}
    {%- endfor %}
    }
{%- for r in range(0, block_rows, 2) %}
    let means{{ r }} = team_sum(vec4f(sums{{ r }}, sums{{ r + 1 }}), local) / f32(params.columns);
    let means{{ r + 1 }} = means{{ r }}.zw;
{%- endfor %}
{%- for r in range(0, block_rows, 4) if centers %}
    let grad_sums{{ r }} = vec4f(grad_sum{{ r }}, grad_sum{{ r + 1 }}, grad_sum{{ r + 2 }}, grad_sum{{ r + 3 }});
    let grad_means{{ r }} = team_sum(grad_sums{{ r }}, local) / f32(params.columns);
{%- endfor %}
{%- for r in range(block_rows) %}
    let factor{{ r }} = inverseSqrt(means{{ r }}.x + params.eps);
{%- endfor %}

    for (var i = local; i < width; i += WORKGROUP_SIZE) {
        {{ load_column() }}
        var sum = Values(0.0);
    {%- for r in range(block_rows) %}
        sum += select(Values(0.0), grad{{ r }} * x{{ r }} * factor{{ r }}, {{ r }}u < count);
        let g{{ r }} = grad{{ r }} * scale{{ " - grad_means%d[%d]" % (r // 4 * 4, r % 4) if centers }};
        grad_input_{{ store }}(first{{ r }} + i, factor{{ r }} * (g{{ r }} - x{{ r }} * (factor{{ r }} * factor{{ r }} * means{{ r }}.y)));
    {%- endfor %}
        partial_sums_{{ store }}(block * width + i, sum);
    {%- if centers %}
        var bias_sum = grad0;
        {%- for r in range(1, block_rows) %}
        bias_sum += select(Values(0.0), grad{{ r }}, {{ r }}u < count);
        {%- endfor %}
        bias_sums_{{ store }}(block * width + i, bias_sum);
    {%- endif %}
    }
}
