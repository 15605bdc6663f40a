// Many time steps of a recurrent layer. A workgroup takes one direction of one sequence, so it waits for no other.
// The vector stays in workgroup memory, and the first turns' weights stay in registers.
{% include cell %}
{% include "rnn/shares.wgsl" %}

const PADDED_COLUMNS = 4u * SLICES * TURNS;

var<workgroup> shared_vector: array<f32, PADDED_COLUMNS>;
// Indexed [slice][row].
var<workgroup> partials: array<f32, SLICES * 4u * ROW_LANES>;

// The steps are listed in the order of time.
fn step_at(count: u32) -> Step {
    let index = min(count, params.step_count - 1u);
    let entry = timetable_quad({{ "params.step_count - 1u - index" if is_backward else "index" }});
    return Step(entry.x, entry.y, entry.z, entry.w);
}

fn weights_at(direction: u32, turn: u32, local: u32) -> mat4x4f {
    return mat4x4f({% for c in range(4) %}arranged_quad(arranged_at(direction, turn, {{ c }}u, local)), {% endfor %});
}

fn vector_quad(slice: u32, turn: u32) -> vec4f {
    let at = 4u * (slice * TURNS + turn);
    return vec4f(shared_vector[at], shared_vector[at + 1u], shared_vector[at + 2u], shared_vector[at + 3u]);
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

fn unit_products(index: u32) -> vec4f {
    var products = vec4f();
    for (var slice = 0u; slice < SLICES; slice++) {
        let at = slice * 4u * ROW_LANES + index;
{%- for r in range(unit_rows) %}
        products[{{ r }}] += partials[at + {{ r }}u * params.size];
{%- endfor %}
    }
    return products;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let sequence = group_index(workgroup) / params.directions;
    let unit = Unit(sequence, group_index(workgroup) % params.directions, local);
    let slice = local / ROW_LANES;
{%- for turn in range(kept_turns) %}
    let kept{{ turn }} = weights_at(unit.direction, {{ turn }}u, local);
{%- endfor %}
    var upcoming = step_at(0u);
    load_vector(source_of(upcoming), unit);
    workgroupBarrier();

    for (var count = 1u; count <= params.step_count; count++) {
        let step = upcoming;
        upcoming = step_at(count);
        if sequence < step.sequences {
            // Of what the last step stored, an invocation reads only its own values.
            var inputs = Inputs();
            if local < params.size {
                inputs = load_inputs(step, unit);
            }
            if slice < SLICES {
                var sums = vec4f();
{%- for turn in range(kept_turns) %}
                sums = multiply_add(kept{{ turn }}, vector_quad(slice, {{ turn }}u), sums);
{%- endfor %}
{%- if shares.turns > kept_turns %}
                // With a constant bound, a compiler would move these loads out of the time loop too, and then spill.
                for (var turn = {{ kept_turns }}u; turn < params.turns; turn++) {
                    sums = multiply_add(weights_at(unit.direction, turn, local), vector_quad(slice, turn), sums);
                }
{%- endif %}
{%- for r in range(4) %}
                partials[(slice * 4u + {{ r }}u) * ROW_LANES + local % ROW_LANES] = sums[{{ r }}];
{%- endfor %}
            }
            workgroupBarrier();
            if local < params.size {
                let values = finish(step, unit, inputs, unit_products(local));
{%- for part in range(gate_count // unit_rows) %}
                shared_vector[{{ part }}u * params.size + local] = values[{{ part }}];
{%- endfor %}
            }
            workgroupBarrier();
        }
    }
}
