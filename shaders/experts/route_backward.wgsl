// The gradient of the router's logits, from that of each pair's weight. An invocation takes one logit.
// A weight is a probability times a constant. So with t = weight · its gradient, a logit's gradient is its own t, if its
// expert was chosen, less its probability times the sum of the token's t.
{{- use("lib/math.wgsl", "lib/exponentials.wgsl") }}

fn exponential_of(token: u32, expert: u32) -> f32 {
    let row = token * params.count;
    let best = choices_quad(token * params.chosen).x;
    return exponential(logits_load(row + expert) - logits_load(row + best));
}

fn probability(token: u32, expert: u32) -> f32 {
    var total = 0.0;
{%- if renormalize %}
    var own = 0.0;
    for (var pair = token * params.chosen; pair < (token + 1u) * params.chosen; pair++) {
        let other = choices_quad(pair).x;
        let term = exponential_of(token, other);
        own += select(0.0, term, other == expert);
        total += term;
    }
{%- else %}
    let own = exponential_of(token, expert);
    for (var other = 0u; other < params.count; other++) {
        total += exponential_of(token, other);
    }
{%- endif %}
    return own / total;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 64u + local;
    let token = at / params.count;
    let expert = at % params.count;
    if token >= params.tokens {
        return;
    }
    var own = 0.0;
    var total = 0.0;
    for (var pair = token * params.chosen; pair < (token + 1u) * params.chosen; pair++) {
        let term = weights_load(pair) * grad_weights_load(places_load(pair));
        own += select(0.0, term, choices_quad(pair).x == expert);
        total += term;
    }
    grad_logits_store(at, params.scale * (own - probability(token, expert) * total));
}
