// RMSNorm's gradient for its input. With g = grad_output · weight and r = inv_rms: r · (g − input · r² · mean(g · input)).
// It leaves r for column_sum.wgsl, which makes the weight's gradient.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}
{% set load = "quad" if quads else "load" %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = team_row(workgroup, local);
    let width = params.columns{{ " / 4u" if quads }};
    let first = min(row, params.rows - 1u) * width;

    var sums = vec2f();
    for (var i = local % LANES; i < width; i += LANES) {
        let x = input_{{ load }}(first + i);
        let g = grad_output_{{ load }}(first + i) * (weight_{{ load }}(i) + params.weight_offset);
        sums += {{ "vec2f(dot(x, x), dot(g, x))" if quads else "vec2f(x, g) * x" }};
    }
    let means = team_sum(vec4f(sums, 0.0, 0.0), local).xy / f32(params.columns);
    let factor = inverseSqrt(means.x + params.eps);
    if row >= params.rows {
        return;
    }
    if local % LANES == 0u {
        inv_rms_store(row, factor);
    }
    for (var i = local % LANES; i < width; i += LANES) {
        let g = grad_output_{{ load }}(first + i) * (weight_{{ load }}(i) + params.weight_offset);
        grad_input_store{{ "_quad" if quads }}(first + i, factor * (g - input_{{ load }}(first + i) * (factor * factor * means.y)));
    }
}
