{# What the cells and the schedules of a recurrent layer share.

   Every array is [row, direction, ...]. A time step's sequences are consecutive rows, the longest first. At each step
   a schedule multiplies the recurrent matrix by a vector for each sequence, and gives a unit's products to the cell,
   which is forward.wgsl or backward.wgsl. A cell has:

     source_of(step)                         the rows of the array `vectors` that the step multiplies
     load_inputs(step, unit)                 all that it reads, so that the loads can overlap the product
     finish(step, unit, inputs, products)    its arithmetic and stores. It returns the unit's part of the next vector. #}

{% macro prelude() -%}
{{ use("lib/activations.wgsl") -}}
const GATES = {{ gate_count }}u;

struct Step {
    previous: u32,   // the first row of the step before
    current: u32,    // its own first row
    sequences: u32,
    ongoing: u32,    // the sequences that have a following step
}

struct Rows {
    first: u32,
    sequences: u32,
}

struct Unit {
    sequence: u32,
    direction: u32,
    index: u32,
}

// The number of the unit's vector at the step that starts at row `first`. The bindings start at row `params.base`.
fn vector_number(first: u32, unit: Unit) -> u32 {
    return (first - params.base + unit.sequence) * params.directions + unit.direction;
}

// The unit's place in an array with a value for each unit.
fn state_at(first: u32, unit: Unit) -> u32 {
    return vector_number(first, unit) * params.size + unit.index;
}

// The place of the unit's first gate. The others follow, `params.size` apart.
fn gates_at(first: u32, unit: Unit) -> u32 {
    return vector_number(first, unit) * GATES * params.size + unit.index;
}

// sums + columns · x, in 16 instructions where the operators would take 20.
fn multiply_add(columns: mat4x4f, x: vec4f, sums: vec4f) -> vec4f {
    return fma(columns[3], x.wwww, fma(columns[2], x.zzzz, fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, sums))));
}
{%- endmacro %}

{# A vec4f of the `count` values that lie `params.size` apart, and then zeros. #}
{% macro load_gates(name, at, count=gate_count) -%}
vec4f({% for g in range(4) %}{{ "%s_load(%s + %du * params.size)" % (name, at, g) if g < count else "0.0" }}, {% endfor %})
{%- endmacro %}

{% macro store_gates(name, at, values) -%}
{%- for g in range(gate_count) %}
    {{ name }}_store({{ at }} + {{ g }}u * params.size, {{ values }}[{{ g }}]);
{%- endfor %}
{%- endmacro %}
