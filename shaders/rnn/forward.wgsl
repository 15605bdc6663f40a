// A recurrent cell. `gates` comes with the input's projections and is left with the activations, for the backward pass.
// `cells` has an LSTM's cell state, or a GRU's recurrent term of the candidate.
{% import "rnn/step.wgsl" as step with context %}
{{ step.main("hidden", "params.previous", "params.sequences", gate_count) }}

fn bias_of(unit: Unit, side: u32, gate: u32) -> f32 {
    return biases_load(((unit.direction * 2u + side) * GATES + gate) * params.size + unit.index);
}

fn finish(unit: Unit, products: vec4f) {
{%- for g in range(gate_count) %}
    let from_input{{ g }} = gates_load(gate_at(params.current, unit, {{ g }}u)) + bias_of(unit, 0u, {{ g }}u);
    let from_hidden{{ g }} = products[{{ g }}] + bias_of(unit, 1u, {{ g }}u) * params.hidden_bias;
{%- endfor %}
    let before = state_at(params.previous, unit);
    let now = state_at(params.current, unit);
{%- if kind == "lstm" %}
    let input = sigmoid(from_input0 + from_hidden0);
    let forget = sigmoid(from_input1 + from_hidden1);
    let candidate = safe_tanh(from_input2 + from_hidden2);
    let output = sigmoid(from_input3 + from_hidden3);
    let cell = forget * cells_load(before) + input * candidate;
    cells_store(now, cell);
    hidden_store(now, output * safe_tanh(cell));
    let activations = vec4f(input, forget, candidate, output);
{%- elif kind == "gru" %}
    let reset = sigmoid(from_input0 + from_hidden0);
    let update = sigmoid(from_input1 + from_hidden1);
    let candidate = safe_tanh(from_input2 + reset * from_hidden2);
    cells_store(now, from_hidden2);
    hidden_store(now, candidate + update * (hidden_load(before) - candidate));
    let activations = vec3f(reset, update, candidate);
{%- else %}
    let sum = from_input0 + from_hidden0;
    let activations = vec2f({{ "safe_tanh(sum)" if kind == "tanh" else "select(sum, 0.0, sum < 0.0 && !is_nan(sum))" }});
    hidden_store(now, activations.x);
{%- endif %}
{%- for g in range(gate_count) %}
    gates_store(gate_at(params.current, unit, {{ g }}u), activations[{{ g }}]);
{%- endfor %}
}
