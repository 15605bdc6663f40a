// The weighted sum of each token's experts. With `shared_output`, an expert that all tokens use is added, under its own gate.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let at = group_index(workgroup) * 64u + local;
    let token = at / params.columns;
    if token >= params.tokens {
        return;
    }
    var sum = {{ "shared_output_load(at) * shared_gate_load(token)" if shared_output else "0.0" }};
    for (var pair = token * params.chosen; pair < (token + 1u) * params.chosen; pair++) {
        sum += weights_load(pair) * results_load({{ "places_load(pair)" if places else "pair" }} * params.columns + at % params.columns);
    }
    output_store(at, sum * params.scale{% if residual %} + residual_load(at){% endif %});
}
