// One time step of a recurrent layer whose matrix has been applied already. `products` is [direction, sequence, row].
{% import "rnn/arrays.wgsl" as arrays with context %}
{% include cell %}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let step = Step(params.previous, params.current, params.sequences, params.ongoing);
    let index = group_index(workgroup) * 64u + local;
    let number = index / params.size;
    let unit = Unit(number / params.directions, number % params.directions, index % params.size);
    if unit.sequence < step.sequences {
        let at = (unit.direction * step.sequences + unit.sequence) * {{ unit_rows }}u * params.size + unit.index;
        finish(step, unit, load_inputs(step, unit), {{ arrays.load_gates("products", "at", unit_rows) }});
    }
}
