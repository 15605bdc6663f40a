// Many time steps of a recurrent layer. A workgroup takes one direction of one sequence, so it waits for no other.
// The vector stays in workgroup memory, and the first turns' weights stay in registers.
{% include cell %}
{% include "rnn/shares.wgsl" %}

const SIZE = {{ size }}u;
const PADDED_COLUMNS = 4u * SLICES * TURNS;

alias KeptWeights = array<mat4x4f, {{ shares.kept_turns }}>;

var<workgroup> shared_vector: array<f32, PADDED_COLUMNS>;
// Indexed [slice][row].
var<workgroup> partials: array<f32, 4u * WORKGROUP_SIZE>;

// The timetable has this dispatch's steps in the order of time, and so with ever fewer sequences.
fn steps_of(sequence: u32) -> u32 {
    var low = 0u;
    var high = params.step_count;
    while low < high {
        let middle = (low + high) / 2u;
        let is_present = sequence < timetable_quad(middle).z;
        low = select(low, middle + 1u, is_present);
        high = select(middle, high, is_present);
    }
    return low;
}

// The step that comes after `done` of a sequence's `count`, or else the last one.
fn step_after(done: u32, count: u32) -> Step {
    let index = min(done, count - 1u);
    let entry = timetable_quad({{ "count - 1u - index" if is_backward else "index" }});
    return Step(entry.x, entry.y, entry.z, entry.w);
}

fn load_vector(source: Rows, unit: Unit) {
    for (var column = unit.index; column < PADDED_COLUMNS; column += WORKGROUP_SIZE) {
        var value = 0.0;
        if column < params.columns && unit.sequence < source.sequences {
            value = {{ vectors }}_load(vector_number(source.first, unit) * params.columns + column);
        }
        shared_vector[column] = value;
    }
}

fn vector_quad(slice: u32, turn: u32) -> vec4f {
    let at = 4u * (slice * TURNS + turn);
    return vec4f(shared_vector[at], shared_vector[at + 1u], shared_vector[at + 2u], shared_vector[at + 3u]);
}

fn weights_at(direction: u32, turn: u32, local: u32) -> mat4x4f {
    return mat4x4f({% for c in range(4) %}arranged_quad(arranged_at(direction, turn, {{ c }}u, local)), {% endfor %});
}

// From `shared_vector` to `partials`.
fn multiply(kept: KeptWeights, direction: u32, local: u32) {
    let slice = local / ROW_LANES;
    var sums = vec4f();
{%- for turn in range(shares.kept_turns) %}
    sums = multiply_add(kept[{{ turn }}], vector_quad(slice, {{ turn }}u), sums);
{%- endfor %}
{%- if shares.turns > shares.kept_turns %}
    // With a constant bound, a compiler could move these loads out of the time loop too, and then spill.
    for (var turn = {{ shares.kept_turns }}u; turn < params.turns; turn++) {
        sums = multiply_add(weights_at(direction, turn, local), vector_quad(slice, turn), sums);
    }
{%- endif %}
{%- for r in range(4) %}
    partials[(slice * 4u + {{ r }}u) * ROW_LANES + local % ROW_LANES] = sums[{{ r }}];
{%- endfor %}
}

fn unit_products(index: u32) -> vec4f {
    var products = vec4f();
    for (var slice = 0u; slice < SLICES; slice++) {
{%- for r in range(unit_rows) %}
        products[{{ r }}] += partials[slice * 4u * ROW_LANES + {{ r }}u * SIZE + index];
{%- endfor %}
    }
    return products;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let sequence = group_index(workgroup) / params.directions;
    let unit = Unit(sequence, group_index(workgroup) % params.directions, local);
    let count = steps_of(sequence);
    if count == 0u {
        return;
    }
    let kept = KeptWeights({% for turn in range(shares.kept_turns) %}weights_at(unit.direction, {{ turn }}u, local), {% endfor %});
    var step = step_after(0u, count);
    var inputs = load_inputs(step, Unit(sequence, unit.direction, min(local, SIZE - 1u)));
    load_vector(source_of(step), unit);
    workgroupBarrier();
    multiply(kept, unit.direction, local);

    for (var done = 0u; done < count; done++) {
        let upcoming = step_after(done + 1u, count);
        workgroupBarrier();
        if local < SIZE {
            let values = finish(step, unit, inputs, unit_products(local));
{%- for part in range(gate_count // unit_rows) %}
            shared_vector[{{ part }}u * SIZE + local] = values[{{ part }}];
{%- endfor %}
        }
        workgroupBarrier();
        // These arrive during the product. Of what a step stores, an invocation reads only its own values.
        if local < SIZE {
            inputs = load_inputs(upcoming, unit);
        }
        multiply(kept, unit.direction, local);
        step = upcoming;
    }
}
