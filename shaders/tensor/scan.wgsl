// Running sums or products along the middle axis of [outer, length, inner]. Where a column has several blocks, a first pass
// gives each block's total. A second starts each block from its carry, which stands for all of the blocks before it.
{% import "lib/teams.wgsl" as layout %}
{{ layout.prelude(teams, size) }}

const NOTHING = {{ type }}({{ 0 if kind == "sum" else 1 }});

fn combined(a: {{ type }}, b: {{ type }}) -> {{ type }} {
    return a {{ "+" if kind == "sum" else "*" }} b;
}

// All that the loops need of the parameters, which are read only once.
struct Walk {
    start: u32,  // the index of row 0
    stride: u32,  // A reversed scan's is negative, and wraps.
    end: u32,
    is_exclusive: bool,
}

fn walk_of(place: Place) -> Walk {
    let is_reversed = params.is_reversed != 0u;
    let first_row = place.outer * params.length + select(0u, params.length - 1u, is_reversed);
    let stride = select(params.inner, 0u - params.inner, is_reversed);
    return Walk(first_row * params.inner + place.column, stride, place.end, params.is_exclusive != 0u);
}

fn index_of(walk: Walk, row: u32) -> u32 {
    return walk.start + row * walk.stride;
}

// Takes in one value, and returns the new total.
fn advanced(total: {{ type }}, value: {{ type }}, walk: Walk, row: u32) -> {{ type }} {
    let next = combined(total, value);
{%- if output %}
    if row < walk.end {
        output_store(index_of(walk, row), select(next, total, walk.is_exclusive));
    }
{%- endif %}
    return next;
}
{% if teams %}
var<workgroup> running: array<{{ type }}, SIZE>;

// The totals of the team's lanes before this one, and of them all. This is Hillis and Steele's scan.
fn team_scan(own: {{ type }}, lane: u32, local: u32) -> vec2<{{ type }}> {
    var total = own;
    workgroupBarrier();
    running[local] = total;
    for (var step = 1u; step < params.lanes; step *= 2u) {
        workgroupBarrier();
        if lane >= step {
            total = combined(running[local - step * params.spread], total);
        }
        workgroupBarrier();
        running[local] = total;
    }
    workgroupBarrier();
    let before = select(NOTHING, running[local - min(lane, 1u) * params.spread], lane > 0u);
    return vec2(before, running[local + (params.lanes - 1u - lane) * params.spread]);
}
{% endif %}
@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let place = place_of(workgroup, local);
    let walk = walk_of(place);
    var total = {{ "carries_load(min(place.team, params.count - 1u))" if carries else "NOTHING" }};
{%- if teams %}
    // In each turn a lane takes eight neighbouring rows.
    for (var done = 0u; done < params.block; done += 8u * params.lanes) {
        let row = place.first + done + 8u * place.lane;
        var own = NOTHING;
    {%- for n in range(8) %}
        let value{{ n }} = select(NOTHING, input_load(index_of(walk, min(row + {{ n }}u, params.length - 1u))), row + {{ n }}u < place.end);
        own = combined(own, value{{ n }});
    {%- endfor %}
        let others = team_scan(own, place.lane, local);
        own = combined(total, others.x);
    {%- for n in range(8) %}
        own = advanced(own, value{{ n }}, walk, row + {{ n }}u);
    {%- endfor %}
        total = combined(total, others.y);
    }
{%- else %}
    for (var row = place.first; row < place.end; row++) {
        total = advanced(total, input_load(index_of(walk, row)), walk, row);
    }
{%- endif %}
{%- if totals %}
    if place.lane == 0u && place.team < params.count {
        totals_store(place.team, total);
    }
{%- endif %}
}
