// One time step of a recurrent layer, for both directions. A team of LANES invocations multiplies the vectors of four
// sequences by the matrix rows of UNITS hidden units. A unit has a row for each gate, or backward just one.
{% include cell %}

const WORKGROUP_SIZE = {{ size }}u;
const LANES = {{ lanes }}u;
const TEAMS = WORKGROUP_SIZE / LANES;
const UNITS = {{ units }}u;

// Four values of the vector that is `offset` sequences after the unit's, and zeros past its end.
fn vector_quad(source: Rows, unit: Unit, offset: u32, quad: u32) -> vec4f {
    let sequence = min(unit.sequence + offset, max(source.sequences, 1u) - 1u);
    let first = vector_number(source.first, Unit(sequence, unit.direction, 0u)) * params.columns;
{%- if aligned %}
    // The array is written a value at a time. A compiler that sees the alignment makes these four loads one.
    let at = 4u * ((params.{{ vectors }}_start + first) / 4u + quad);
    return vec4f({{ vectors }}[at], {{ vectors }}[at + 1u], {{ vectors }}[at + 2u], {{ vectors }}[at + 3u]);
{%- else %}
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let at = first + min(columns, vec4u(params.columns - 1u));
    let values = vec4f({{ vectors }}_load(at.x), {{ vectors }}_load(at.y), {{ vectors }}_load(at.z), {{ vectors }}_load(at.w));
    return select(vec4f(), values, columns < vec4u(params.columns));
{%- endif %}
}

// Row r of a team whose first unit is `index`.
fn team_row(index: u32, r: u32) -> u32 {
    return r / UNITS * params.size + min(index + r % UNITS, params.size - 1u);
}

// Column r has a lane's share of the products of the team's row r with the four sequences.
{%- for w in ("w0", "w1") if w in bindings %}
{%- set is_plain = bindings[w].quads and bindings[w].dtype == "f32" %}{# its quads need no decoding and no mask #}
fn products_{{ w }}(source: Rows, first: Unit, lane: u32) -> mat4x4f {
    {%- for r in range(units * unit_rows) %}
    let row{{ r }} = team_row(first.index, {{ r }}u);
    {%- if is_plain %}
    let start{{ r }} = (params.{{ w }}_start + row{{ r }} * params.{{ w }}_stride) / 4u;
    {%- endif %}
    {%- endfor %}
    var sums = mat4x4f();
    for (var quad = lane; quad < (params.columns + 3u) / 4u; quad += LANES) {
        let columns = transpose(mat4x4f({% for i in range(4) %}vector_quad(source, first, {{ i }}u, quad), {% endfor %}));
    {%- for r in range(units * unit_rows) %}
        let weights{{ r }} = {{ w }}{{ ("[start%d + quad]" if is_plain else "_quad(row%d, quad)") % r }};
        sums[{{ r }}] = multiply_add(columns, weights{{ r }}, sums[{{ r }}]);
    {%- endfor %}
    }
    return sums;
}
{%- endfor %}

// Column i has those for sequence i.
fn team_products(source: Rows, first: Unit, lane: u32) -> mat4x4f {
{%- if w1 %}
    if first.direction == 1u {
        return transpose(products_w1(source, first, lane));
    }
{%- endif %}
    return transpose(products_w0(source, first, lane));
}
{% if lanes > 1 %}
// Indexed [sequence][team][lane]. A gap after each team's lanes puts the teams in different banks.
var<workgroup> partials: array<vec4f, 4u * TEAMS * (LANES + 1u)>;

fn partials_at(sequence: u32, team: u32) -> u32 {
    return (sequence * TEAMS + team) * (LANES + 1u);
}
{% endif %}
@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let step = Step(params.previous, params.current, params.sequences, params.ongoing);
    let group_units = TEAMS * UNITS;
    let unit_groups = (params.size + group_units - 1u) / group_units;
    let tile = group_index(workgroup) / unit_groups;
    let corner = Unit(tile / params.directions * 4u, tile % params.directions, group_index(workgroup) % unit_groups * group_units);
    let first = Unit(corner.sequence, corner.direction, corner.index + local / LANES * UNITS);
{%- if lanes > 1 %}

    // The first invocations each finish one unit of one sequence.
    let offset = local / group_units;
    let place = local % group_units;
    let sequence = corner.sequence + min(offset, 3u);
    let index = corner.index + place;
    let finishes = offset < 4u && sequence < step.sequences && index < params.size;
    // All of them load, since a branch would end in a wait.
    let unit = Unit(min(sequence, step.sequences - 1u), corner.direction, min(index, params.size - 1u));
    let inputs = load_inputs(step, unit);
    let sums = team_products(source_of(step), first, local % LANES);
    {%- for i in range(4) %}
    partials[partials_at({{ i }}u, local / LANES) + local % LANES] = sums[{{ i }}];
    {%- endfor %}
    workgroupBarrier();
    if finishes {
        let at = partials_at(offset, place / UNITS);
        var products = vec4f();
        for (var lane = at; lane < at + LANES; lane += 8u) {
    {%- for i in range(8) %}
            products += {{ "partials[lane + %du]" % i if units == 1 else "vec4f(partials[lane + %du][place %% UNITS])" % i }};
    {%- endfor %}
        }
        finish(step, unit, inputs, products);
    }
{%- else %}
    let sums = team_products(source_of(step), first, 0u);
    for (var i = 0u; i < 4u && first.sequence + i < step.sequences && first.index < params.size; i++) {
        let unit = Unit(first.sequence + i, first.direction, first.index);
        finish(step, unit, load_inputs(step, unit), sums[i]);
    }
{%- endif %}
}
