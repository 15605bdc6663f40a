// The sum of squares of each tile of several gradients, a workgroup for each tile.
// With `copies`, it also copies the gradients side by side, each from a multiple of UNIT.
{{- use("lib/reduce.wgsl") }}

override WORKGROUP_SIZE: u32 = 256u;
override LANES: u32 = WORKGROUP_SIZE;
const TILE = 2048u;
const UNIT = 64u;

struct Place {
    slot: u32,
    first: u32,  // the tile's first value, within the slot's gradient
    size: u32,  // of that gradient
    copy: u32,  // where its copy starts
}

// The same place within the next slot, if it lies past the end of its own.
fn moved_on(place: Place, next_size: u32) -> Place {
    if place.first < place.size {
        return place;
    }
    let passed = (place.size + TILE - 1u) / TILE * TILE;
    let copied = (place.size + UNIT - 1u) / UNIT * UNIT;
    return Place(place.slot + 1u, place.first - passed, next_size, place.copy + copied);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let group = group_index(workgroup);
    var place = Place(0u, group * TILE, params.size0, 0u);
{%- for slot in range(1, slots) %}
    place = moved_on(place, params.size{{ slot }});
{%- endfor %}

    let end = min(place.first + TILE, place.size);
    var sum = 0.0;
    switch place.slot {
    {%- for slot in range(slots) %}
        case {{ slot }}u: {
            for (var i = place.first + local; i < end; i += WORKGROUP_SIZE) {
                let slope = grad{{ slot }}_load(i);
                sum += slope * slope;
                {%- if copies %}
                copies_store(place.copy + i, slope);
                {%- endif %}
            }
        }
    {%- endfor %}
        default: {}
    }
    let total = team_sum(vec4f(sum), local).x;
    if local == 0u && group < params.tiles {
        partials_store(group, total);
    }
}
