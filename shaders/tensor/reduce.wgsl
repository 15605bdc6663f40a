// One pass of a reduction: [outer, length, inner] becomes [outer, blocks, inner]. Each field of a total has a tensor of its
// own. The first pass reads values, and a later one reads the totals of the pass before.
{% import "lib/teams.wgsl" as layout %}
{{ layout.prelude(teams, size) }}
{{- use("lib/math.wgsl") }}
{%- if "stream" in bindings %}{{ use("lib/threefry.wgsl") }}{% endif %}

struct Total {
{%- for name, type in fields %}
    {{ name }}: {{ type }},
{%- endfor %}
}

// Each kind has the total of no values, the total of one, and that of two totals.
{% if kind in ("argmax", "argmin") -%}
fn nothing() -> Total {
    return Total(0u, 0x7fffffff);
}

fn single(value: {{ type }}, row: u32) -> Total {
{%- if type == "f32" %}
    return Total(sort_key({{ "-" if kind == "argmin" }}value), i32(row));
{%- else %}
    return Total({{ "~" if kind == "argmin" }}(u32(value){{ " ^ 0x80000000u" if type == "i32" }}), i32(row));
{%- endif %}
}

fn combined(a: Total, b: Total) -> Total {
    let wins = b.key > a.key || (b.key == a.key && b.index < a.index);
    return Total(max(a.key, b.key), select(a.index, b.index, wins));
}
{%- elif kind == "moments" -%}
// The mean is `origin`, which is one of the values, plus `offset`. So a large mean costs no digits, and equal values give
// an exact zero.
fn nothing() -> Total {
    return Total(0.0, 0.0, 0.0, 0.0);
}

fn single(value: f32, row: u32) -> Total {
    return Total(select(nan(), 0.0, is_finite(value)), value, 0.0, 1.0);
}

// This is Chan's formula.
fn combined(a: Total, b: Total) -> Total {
    let weight = a.weight + b.weight;
    let share = b.weight / max(weight, 1.0);
    let origin = select(b.origin, a.origin, a.weight > 0.0);
    let change = select(0.0, (b.origin - origin) + (b.offset - a.offset), b.weight > 0.0);
    let squares = a.squares + b.squares + (change * share) * (change * a.weight);
    return Total(squares, origin, a.offset + change * share, weight);
}
{%- elif kind in ("tied_max", "tied_min") -%}
fn nothing() -> Total {
    return Total({{ "-" if kind == "tied_max" }}infinity(), 0);
}

fn single(value: f32, row: u32) -> Total {
    return Total(value, 1);
}

fn combined(a: Total, b: Total) -> Total {
    let value = {{ "maximum" if kind == "tied_max" else "minimum" }}(a.value, b.value);
    return Total(value, select(0, a.ties, a.value == value) + select(0, b.ties, b.value == value));
}
{%- elif kind == "exponentials" -%}
// The largest value, and the sum of the exponentials below it. Starting above −∞ keeps the differences from being NaN.
{{ use("lib/lowest.wgsl") }}

fn nothing() -> Total {
    return Total(LOWEST, 0.0);
}

fn single(value: f32, row: u32) -> Total {
    return Total(max(value, LOWEST), select(select(nan(), 0.0, value < 0.0 && !is_nan(value)), 1.0, is_finite(value)));
}

fn combined(a: Total, b: Total) -> Total {
    let factor = exp(-abs(a.largest - b.largest));
    return Total(max(a.largest, b.largest), select(a.sum * factor + b.sum, a.sum + b.sum * factor, a.largest > b.largest));
}
{%- elif kind == "dot" -%}
fn nothing() -> Total {
    return Total(0.0, 0.0);
}

fn combined(a: Total, b: Total) -> Total {
    return Total(a.products + b.products, a.sum + b.sum);
}
{%- else -%}
{% set result = fields[0][1] -%}
fn nothing() -> Total {
{%- if kind == "max" %}
    return Total({{ {"f32": "-infinity()", "i32": "bitcast<i32>(0x80000000u)", "u32": "0u"}[type] }});
{%- elif kind == "min" %}
    return Total({{ {"f32": "infinity()", "i32": "0x7fffffff", "u32": "0xffffffffu"}[type] }});
{%- else %}
    return Total({{ result }}({{ 1 if kind in ("prod", "all") else 0 }}));
{%- endif %}
}

fn single(value: {{ type }}, row: u32) -> Total {
{%- if kind in ("count", "any", "all") %}
    return Total({{ result }}({{ "is_true(value)" if type == "f32" else "bool(value)" }}));
{%- else %}
    return Total(value);
{%- endif %}
}

fn combined(a: Total, b: Total) -> Total {
{%- if kind in ("max", "min") %}
    return Total({{ kind }}{{ "imum" if type == "f32" }}(a.value, b.value));
{%- else %}
    return Total(a.value {{ {"prod": "*", "any": "|", "all": "&"}.get(kind, "+") }} b.value);
{%- endif %}
}
{%- endif %}

fn total_at(place: Place, row: u32) -> Total {
{%- if is_first %}
    let at = (place.outer * params.length + row) * params.inner + place.column;
    {%- if kind == "dot" %}
    return Total(input_load(at) * other_load(at), input_load(at));
    {%- elif "stream" in bindings %}
    let bits = random_bits(vec2u(stream_load(0u), stream_load(1u)), params.first_draw + at);
    return single(input_load(at) + gumbel_from(bits), params.first_row + row);
    {%- else %}
    return single(input_load(at), params.first_row + row);
    {%- endif %}
{%- else %}
    // A later pass can take two axes at once, the second and fourth of [before, runs, between, run_length, inner].
    let run = place.outer / params.between * params.runs + row / params.run_length;
    let earlier_row = (run * params.between + place.outer % params.between) * params.run_length + row % params.run_length;
    let at = earlier_row * params.inner + place.column;
    return Total({% for name, _ in fields %}earlier_{{ name }}_load(at), {% endfor %});
{%- endif %}
}
{% if teams %}
var<workgroup> totals: array<Total, SIZE>;
{% endif %}
@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let place = place_of(workgroup, local);
    // Mesa 22's OpenGL loses a parameter that is first read in the condition of a loop that some invocations leave early.
    let lanes = params.lanes;
    var total = nothing();
    var row = place.first + place.lane;
{%- if kind != "prod" %}
    // Eight loads are in flight together. Adding them in pairs also rounds less.
    for (; row + 7u * lanes < place.end; row += 8u * lanes) {
    {%- for n in range(8) %}
        let t{{ n }} = total_at(place, row + {{ n }}u * lanes);
    {%- endfor %}
        let low = combined(combined(t0, t1), combined(t2, t3));
        let high = combined(combined(t4, t5), combined(t6, t7));
        total = combined(total, combined(low, high));
    }
{%- endif %}
    for (; row < place.end; row += lanes) {
        total = combined(total, total_at(place, row));
    }
{%- if teams %}
    // One barrier a step is enough, since each step writes other slots than the one before has read.
    for (var step = lanes / 2u; step > 0u; step /= 2u) {
        if place.lane >= step && place.lane < 2u * step {
            totals[local] = total;
        }
        workgroupBarrier();
        if place.lane < step {
            total = combined(total, totals[local + step * params.spread]);
        }
    }
{%- endif %}
    if place.lane == 0u && place.team < params.count {
    {%- if kind == "moments" %}
        total.squares /= params.divisor;
        total.squares = select(total.squares, square_root(total.squares), params.takes_root != 0u);
    {%- elif kind == "sum" and type == "f32" %}
        total.value /= params.divisor;
    {%- endif %}
    {%- for name, _ in fields %}
        total_{{ name }}_store(place.team, total.{{ name }});
    {%- endfor %}
    }
}
