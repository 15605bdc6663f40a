{# One time step of a recurrent layer, forward or backward, for both directions.

   Every array is [row, direction, ...]. A step's sequences are consecutive rows, the longest first. A team takes one
   hidden unit of four sequences: it multiplies their `vectors` by the unit's rows of the recurrent matrix, and then
   `finish` does the cell's own arithmetic. Forward, those are the last states and one row for each gate. Backward,
   they are the gradients of the following step's gates, and one row of the transposed matrix. #}
{% import "lib/rows.wgsl" as rows with context %}

{% macro main(vectors, vector_row, vector_count, matrix_rows) -%}
{{ rows.prelude(teams) }}
{{- use("lib/activations.wgsl") }}

const GATES = {{ gate_count }}u;

struct Unit {
    sequence: u32,
    direction: u32,
    index: u32,
}

// The unit's place in an array with a value for each unit, at the step that starts at row `first`.
fn state_at(first: u32, unit: Unit) -> u32 {
    return ((first + unit.sequence) * params.directions + unit.direction) * params.size + unit.index;
}

fn gate_at(first: u32, unit: Unit, gate: u32) -> u32 {
    return (((first + unit.sequence) * params.directions + unit.direction) * GATES + gate) * params.size + unit.index;
}

fn vector_quad(unit: Unit, offset: u32, quad: u32) -> vec4f {
    let sequence = min(unit.sequence + offset, max({{ vector_count }}, 1u) - 1u);
    let first = (({{ vector_row }} + sequence) * params.directions + unit.direction) * params.columns;
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let at = first + min(columns, vec4u(params.columns - 1u));
    let values = vec4f({{ vectors }}_load(at.x), {{ vectors }}_load(at.y), {{ vectors }}_load(at.z), {{ vectors }}_load(at.w));
    return select(vec4f(), values, columns < vec4u(params.columns));
}

// Column g has the products of matrix row g with the four sequences.
{%- for w in ("w0", "w1") if w in bindings %}
fn products_{{ w }}(unit: Unit, lane: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var quad = lane; quad < (params.columns + 3u) / 4u; quad += LANES) {
        let vectors = mat4x4f({% for i in range(4) %}vector_quad(unit, {{ i }}u, quad), {% endfor %});
    {%- for g in range(matrix_rows) %}
        sums[{{ g }}] += {{ w }}_quad({{ g }}u * params.size + unit.index, quad) * vectors;
    {%- endfor %}
    }
    return sums;
}
{%- endfor %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let teams = WORKGROUP_SIZE / LANES;
    let unit_groups = (params.size + teams - 1u) / teams;
    let index = group_index(workgroup) % unit_groups * teams + local / LANES;
    let tile = group_index(workgroup) / unit_groups;
    let first = Unit(tile / params.directions * 4u, tile % params.directions, min(index, params.size - 1u));
    var sums = mat4x4f();
{%- if w0 %}
    if first.direction == 0u {
        sums = products_w0(first, local % LANES);
    }
{%- endif %}
{%- if w1 %}
    if first.direction == 1u {
        sums = products_w1(first, local % LANES);
    }
{%- endif %}
{%- for g in range(matrix_rows) if w0 %}
    sums[{{ g }}] = team_sum(sums[{{ g }}], local);
{%- endfor %}

    for (var i = local % LANES; i < 4u && first.sequence + i < params.sequences && index < params.size; i += LANES) {
        let unit = Unit(first.sequence + i, first.direction, index);
{%- if products %}
        // The matrix is over the binding limit, and was applied beforehand.
        let at = (unit.direction * params.sequences + unit.sequence) * {{ matrix_rows }}u * params.size + index;
        finish(unit, vec4f({% for g in range(4) %}products_load(at + {{ g % matrix_rows }}u * params.size), {% endfor %}));
{%- else %}
        finish(unit, vec4f(sums[0][i], sums[1][i], sums[2][i], sums[3][i]));
{%- endif %}
    }
}
{%- endmacro %}
