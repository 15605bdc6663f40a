// The gradient of the mean cross-entropy: each row's softmax, less 1 at its label, over the number of rows that count.
// A lane takes four logits at once, so that their loads are in flight together.
{% import "lib/teams.wgsl" as layout %}
{{ layout.prelude(teams, size) }}
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let place = place_of(workgroup, local);
    if place.team >= params.count {
        return;
    }
    let row = place.outer;
    let label = labels_load(row);
    let counts = label != params.ignore_index;
    let row_largest = largest_load(row);
    let inverse_sum = 1.0 / sums_load(row);
    // A label that is no class makes its row NaN, as it does the loss.
    let scale = select(nan(), {{ "grad_loss_load(0u)" if grad_loss else "1.0" }} / counted_load(0u), u32(label) < params.length);
    let first = row * params.length;
    let lanes = params.lanes;
    for (var column = place.first + place.lane; column < place.end; column += 4u * lanes) {
    {%- for n in range(4) %}
        let column{{ n }} = column + select(0u, {{ n }}u * lanes, column + {{ n }}u * lanes < place.end);  // past the end, the first again
        let logit{{ n }} = logits_load(first + column{{ n }});
    {%- endfor %}
    {%- for n in range(4) %}
        let slope{{ n }} = exp(logit{{ n }} - row_largest) * inverse_sum - f32(i32(column{{ n }}) == label);
        grad_store(first + column{{ n }}, select(0.0, slope{{ n }} * scale, counts));
    {%- endfor %}
    }
}
