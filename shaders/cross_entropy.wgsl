// Cross-entropy in two stages, with a sum over the rows between them. The first leaves for each row its loss, 1 if it
// counts, its largest logit and its sum of exponentials. The second divides by the count, for the mean and the gradient.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}
{{- use("lib/lowest.wgsl") }}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = min(team_row(workgroup, local), params.rows - 1u);
    let exists = team_row(workgroup, local) < params.rows;
    let first = row * params.columns;
    let label = labels_load(row);
    let counts = label != params.ignore_index;
{%- if totals %}
    let stats = row_stats_quad(row);
    let count = totals_load(1u);
    for (var i = local % LANES; exists && i < params.columns; i += LANES) {
        let slope = exp(logits_load(first + i) - stats.z) / stats.w - f32(i32(i) == label);
        grad_store(first + i, select(0.0, slope / count, counts));
    }
    if group_index(workgroup) + local == 0u {
        loss_store(0u, totals_load(0u) / count);
    }
{%- else %}
    var own = LOWEST;
    for (var i = local % LANES; i < params.columns; i += LANES) {
        own = max(own, logits_load(first + i));
    }
    let largest = team_max(vec4f(own), local).x;
    own = 0.0;
    for (var i = local % LANES; i < params.columns; i += LANES) {
        own += exp(logits_load(first + i) - largest);
    }
    var sum = team_sum(vec4f(own), local).x;
    var loss = log(sum) + (largest - logits_load(first + min(u32(label), params.columns - 1u)));
    if u32(label) >= params.columns {  // a label that is no class makes the loss and its gradient NaN
        sum = bitcast<f32>(0x7fc00000u | row);
        loss = sum;
    }
    if exists && local % LANES == 0u {
        row_stats_store_quad(row, vec4f(select(0.0, loss, counts), f32(counts), largest, sum));
    }
{%- endif %}
}
