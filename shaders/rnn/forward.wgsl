// A recurrent cell. `gates` comes with the input's projections and is left with the activations, for the backward pass.
// `cells` has an LSTM's cell state, or a GRU's recurrent term of the candidate.
{% import "rnn/arrays.wgsl" as arrays with context %}
{{ arrays.prelude() }}

struct Inputs {
    projections: vec4f,
    hidden_bias: vec4f,
    before: f32,  // an LSTM's last cell state, or a GRU's last hidden state
}

fn source_of(step: Step) -> Rows {
    return Rows(step.previous, step.sequences);
}

fn load_inputs(step: Step, unit: Unit) -> Inputs {
    let own_gates = gates_at(step.current, unit);
    let own_bias = unit.direction * GATES * params.size + unit.index;
    var inputs = Inputs();
    inputs.projections = {{ arrays.load_gates("gates", "own_gates") }};
    inputs.hidden_bias = {{ arrays.load_gates("hidden_bias", "own_bias") }};
{%- if kind == "lstm" %}
    inputs.before = cells_load(state_at(step.previous, unit));
{%- elif kind == "gru" %}
    inputs.before = hidden_load(state_at(step.previous, unit));
{%- endif %}
    return inputs;
}

fn finish(step: Step, unit: Unit, inputs: Inputs, products: vec4f) -> vec4f {
    let from_hidden = products + inputs.hidden_bias * select(1.0, params.first_step_bias, step.previous == 0u);
    let sums = inputs.projections + from_hidden;
    let now = state_at(step.current, unit);
{%- if kind == "lstm" %}
    let input = sigmoid(sums[0]);
    let forget = sigmoid(sums[1]);
    let candidate = safe_tanh(sums[2]);
    let output = sigmoid(sums[3]);
    let cell = forget * inputs.before + input * candidate;
    cells_store(now, cell);
    let state = output * safe_tanh(cell);
    let activations = vec4f(input, forget, candidate, output);
{%- elif kind == "gru" %}
    let reset = sigmoid(sums[0]);
    let update = sigmoid(sums[1]);
    let candidate = safe_tanh(inputs.projections[2] + reset * from_hidden[2]);
    cells_store(now, from_hidden[2]);
    let state = candidate + update * (inputs.before - candidate);
    let activations = vec3f(reset, update, candidate);
{%- else %}
    let state = {{ "safe_tanh(sums.x)" if kind == "tanh" else "select(sums.x, 0.0, sums.x < 0.0 && !is_nan(sums.x))" }};
    let activations = vec4f(state);
{%- endif %}
    hidden_store(now, state);
    let own_gates = gates_at(step.current, unit);
    {{- arrays.store_gates("gates", "own_gates", "activations") }}
    return vec4f(state);
}
