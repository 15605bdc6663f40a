// A recurrent cell's gradients. `grad_hidden` and `grad_cells` come with what flows in from outside the recurrence.
// Only the first `params.ongoing` sequences have a following step. The rows of the initial state count as a step
// with no cell, where `params.is_initial` is set.
{% import "rnn/step.wgsl" as step with context %}
{{ step.main("grad_recurrent" if kind == "gru" else "grad_gates", "params.following", "params.ongoing", 1) }}

fn finish(unit: Unit, products: vec4f) {
    let before = state_at(params.previous, unit);
    let now = state_at(params.current, unit);
    let grad = grad_hidden_load(now) + select(0.0, products.x, unit.sequence < params.ongoing);
    if params.is_initial != 0u {
        grad_hidden_store(now, grad);
        return;
    }
{%- set names = {"lstm": ["input", "forget", "candidate", "output"], "gru": ["reset", "update", "candidate"]} %}
{%- for name in names.get(kind, ["output"]) %}
    let {{ name }} = gates_load(gate_at(params.current, unit, {{ loop.index0 }}u));
{%- endfor %}
{%- if kind == "lstm" %}
    let squashed = safe_tanh(cells_load(now));
    let grad_cell = grad_cells_load(now) + grad * output * (1.0 - squashed * squashed);
    grad_cells_store(before, grad_cells_load(before) + grad_cell * forget);
    let slopes = vec4f(
        grad_cell * candidate * input * (1.0 - input),
        grad_cell * cells_load(before) * forget * (1.0 - forget),
        grad_cell * input * (1.0 - candidate * candidate),
        grad * squashed * output * (1.0 - output),
    );
{%- elif kind == "gru" %}
    grad_hidden_store(before, grad_hidden_load(before) + grad * update);
    let grad_candidate = grad * (1.0 - update) * (1.0 - candidate * candidate);
    let slopes = vec3f(
        grad_candidate * cells_load(now) * reset * (1.0 - reset),
        grad * (hidden_load(before) - candidate) * update * (1.0 - update),
        grad_candidate,
    );
    {%- for g in range(3) %}
    grad_recurrent_store(gate_at(params.current, unit, {{ g }}u), slopes[{{ g }}]{{ " * reset" if loop.last }});
    {%- endfor %}
{%- else %}
    let slopes = vec2f({{ "grad * (1.0 - output * output)" if kind == "tanh" else "select(0.0, grad, output > 0.0)" }});
{%- endif %}
{%- for g in range(gate_count) %}
    grad_gates_store(gate_at(params.current, unit, {{ g }}u), slopes[{{ g }}]);
{%- endfor %}
}
