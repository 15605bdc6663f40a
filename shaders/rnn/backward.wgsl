// A recurrent cell's gradients. `grad_hidden` and `grad_cells` come with what flows in from outside the recurrence.
// The rows of the initial state, from row 0, count as a step with no cell.
{% import "rnn/arrays.wgsl" as arrays with context %}
{{ arrays.prelude() }}

struct Inputs {
    activations: vec4f,
    grad_state: f32,
    cell: f32,
    grad_cell: f32,
    before: f32,       // an LSTM's last cell state, or a GRU's last hidden state
    grad_before: f32,  // the gradient of that so far
}

// Where no sequence goes on, the products are not used, and the step's own rows stand in.
fn source_of(step: Step) -> Rows {
    return Rows(step.current + select(0u, step.sequences, step.ongoing > 0u), step.ongoing);
}

fn load_inputs(step: Step, unit: Unit) -> Inputs {
    let own_gates = gates_at(step.current, unit);
    let before = state_at(step.previous, unit);
    let now = state_at(step.current, unit);
    var inputs = Inputs();
    inputs.activations = {{ arrays.load_gates("gates", "own_gates") }};
    inputs.grad_state = grad_hidden_load(now);
{%- if kind == "lstm" %}
    inputs.cell = cells_load(now);
    inputs.grad_cell = grad_cells_load(now);
    inputs.before = cells_load(before);
    inputs.grad_before = grad_cells_load(before);
{%- elif kind == "gru" %}
    inputs.cell = cells_load(now);
    inputs.before = hidden_load(before);
    inputs.grad_before = grad_hidden_load(before);
{%- endif %}
    return inputs;
}

fn finish(step: Step, unit: Unit, inputs: Inputs, products: vec4f) -> vec4f {
    let grad = inputs.grad_state + select(0.0, products.x, unit.sequence < step.ongoing);
{%- set names = {"lstm": ["input", "forget", "candidate", "output"], "gru": ["reset", "update", "candidate"]} %}
{%- for name in names.get(kind, ["output"]) %}
    let {{ name }} = inputs.activations[{{ loop.index0 }}];
{%- endfor %}
{%- if kind == "lstm" %}
    let squashed = safe_tanh(inputs.cell);
    let grad_cell = inputs.grad_cell + grad * output * (1.0 - squashed * squashed);
    let slopes = vec4f(
        grad_cell * candidate * input * (1.0 - input),
        grad_cell * inputs.before * forget * (1.0 - forget),
        grad_cell * input * (1.0 - candidate * candidate),
        grad * squashed * output * (1.0 - output),
    );
{%- elif kind == "gru" %}
    let grad_candidate = grad * (1.0 - update) * (1.0 - candidate * candidate);
    let slopes = vec4f(
        grad_candidate * inputs.cell * reset * (1.0 - reset),
        grad * (inputs.before - candidate) * update * (1.0 - update),
        grad_candidate,
        0.0,
    );
    let recurrent_slopes = slopes * vec4f(1.0, 1.0, reset, 0.0);
{%- else %}
    let slopes = vec4f({{ "grad * (1.0 - output * output)" if kind == "tanh" else "select(0.0, grad, output > 0.0)" }});
{%- endif %}

    // Nothing reads the slopes of the initial state's rows.
    let own_gates = gates_at(step.current, unit);
    {{- arrays.store_gates("grad_gates", "own_gates", "slopes") }}
{%- if kind == "gru" %}
    {{- arrays.store_gates("grad_recurrent", "own_gates", "recurrent_slopes") }}
{%- endif %}
    let before = state_at(step.previous, unit);
    if step.current == 0u {
        grad_hidden_store(before, grad);
{%- if kind == "lstm" %}
    } else {
        grad_cells_store(before, inputs.grad_before + grad_cell * forget);
{%- elif kind == "gru" %}
    } else {
        grad_hidden_store(before, inputs.grad_before + grad * update);
{%- endif %}
    }
    return {{ "recurrent_slopes" if kind == "gru" else "slopes" }};
}
