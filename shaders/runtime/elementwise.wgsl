// One elementwise op, or a chain of them. Operands are numbers, or views with any strides. A negative stride wraps.
// An invocation takes one element, or four neighbours. runtime/traversal.py chooses how it reaches each view.
{{- use(*libraries) }}
{%- set tiled = "tile" in accesses %}
{%- set row, column = "i" ~ (rank - 2), "i" ~ (rank - 1) %}

// The same bits, of which a compiler knows nothing: not even that they equal those under another key.
// Otherwise it would turn (x + y) - x into y, or x - x into 0, and lose a NaN that separate ops would give.
fn hidden(bits: u32, key: u32) -> u32 {
    return bits | (params.zero * key);
}

// The f16 that a store would make of x, in half the instructions of packing and unpacking it.
fn nearest_half(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    // A sum with 2¹³ times x's power of two keeps 11 bits of x. Subnormal values all take the least power.
    let large = bitcast<f32>(clamp(bits & 0x7f800000u, 0x38800000u, 0x47800000u) + 0x06800000u);
    let rounded = bitcast<u32>(bitcast<f32>(hidden(bitcast<u32>(abs(x) + large), 1u)) - large);
    let magnitude = select(rounded, max(rounded, 0x7f800000u), rounded >= 0x47800000u);
    return bitcast<f32>(magnitude | (bits & 0x80000000u));
}
{% for parameters, type, expression, _ in steps %}
fn step{{ loop.index0 }}({{ parameters }}) -> {{ type }} {
    return {{ type }}({{ expression }});
}
{% endfor %}
struct Results {
{%- for view, _ in stores %}
    view{{ view }}: {{ types[view] }},
{%- endfor %}
}

fn apply({% for view in loads %}value{{ view }}: {{ types[view] }}, {% endfor %}) -> Results {
{%- for _, _, _, arguments in steps %}
    let result{{ loop.index0 }} = step{{ loop.index0 }}({{ arguments }});
{%- endfor %}
    return Results({{ stores | map("last") | join(", ") }});
}

// An index along each axis.
struct Place {
{%- for axis in range(rank) %}
    i{{ axis }}: u32,
{%- endfor %}
}

fn place_of(index: u32) -> Place {
    var rest = index;
{%- for axis in range(rank - 1, 0, -1) %}
    let i{{ axis }} = rest % params.size{{ axis }};
    rest /= params.size{{ axis }};
{%- endfor %}
    return Place(rest{% for axis in range(1, rank) %}, i{{ axis }}{% endfor %});
}
{% for name in bindings %}
fn {{ name }}_at(place: Place) -> u32 {
    return {% for axis in range(rank) %}{{ " + " if axis }}place.i{{ axis }} * params.{{ name }}_stride{{ axis }}{% endfor %};
}
{% endfor %}
// The shift keeps the sign of an offset that has wrapped.
fn quad_of(offset: u32) -> u32 {
    return bitcast<u32>(bitcast<i32>(offset) >> 2u);
}

{%- if tiled %}

// A workgroup takes a square of the last two axes. An input whose columns are consecutive is read along those, into
// workgroup memory. The padding puts the values of a row in different banks.
const TILE = 32u;
const PITCH = TILE + 1u;
{%- for view in loads if accesses[view] == "tile" %}
var<workgroup> tile{{ view }}: array<{{ types[view] }}, TILE * PITCH>;
{%- endfor %}

// Past an edge, it gives the last row or column.
fn place_in(tile: Place, row: u32, column: u32) -> Place {
    var place = tile;
    place.{{ row }} = min(tile.{{ row }} * TILE + row, params.rows - 1u);
    place.{{ column }} = min(tile.{{ column }} * TILE + column, params.columns - 1u);
    return place;
}
{%- endif %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
{%- if tiled %}
    if group_index(workgroup) >= params.count {
        return;
    }
    let tile = place_of(group_index(workgroup));
    {%- for view in loads if accesses[view] == "tile" %}
        {%- for first in (0, 8, 16, 24) %}
    let staged{{ view }}_{{ first }} = view{{ view }}_load(view{{ view }}_at(place_in(tile, local % TILE, local / TILE + {{ first }}u)));
        {%- endfor %}
        {%- for first in (0, 8, 16, 24) %}
    tile{{ view }}[(local / TILE + {{ first }}u) * PITCH + local % TILE] = staged{{ view }}_{{ first }};
        {%- endfor %}
    {%- endfor %}
    workgroupBarrier();

    let row = local / 8u;
    let column = local % 8u * 4u;
    let inside = vec4(tile.{{ column }} * TILE + column) + vec4u(0u, 1u, 2u, 3u) < vec4(params.columns);
    if !inside.x || tile.{{ row }} * TILE + row >= params.rows {
        return;
    }
    {%- for lane in lanes %}
    let place_{{ lane }} = place_in(tile, row, column + {{ loop.index0 }}u);
    {%- endfor %}
{%- else %}
    let index = (group_index(workgroup) * 256u + local) * {{ lanes | length }}u;
    if index >= params.count {
        return;
    }
    let place_x = place_of(index);
    {%- for lane in lanes[1:] if "single" in accesses %}
    let place_{{ lane }} = place_of(min(index + {{ loop.index }}u, params.count - 1u));
    {%- endfor %}
    {%- if ragged %}
    let inside = vec4(index) + vec4u(0u, 1u, 2u, 3u) < vec4(params.count);
    {%- endif %}
{%- endif %}
{% for view in loads %}
    {%- set name = "view" ~ view %}
    {%- if accesses[view] == "quad" %}
    let values{{ view }} = {{ name }}_quad(quad_of({{ name }}_at(place_x)));
    {%- elif accesses[view] == "tile" %}
    let values{{ view }} = vec4({% for i in range(4) %}tile{{ view }}[(column + {{ i }}u) * PITCH + row], {% endfor %});
    {%- else %}
    let values{{ view }} = vec4({% for lane in (lanes if accesses[view] == "single" else "x") %}{{ name }}_load({{ name }}_at(place_{{ lane }})), {% endfor %});
    {%- endif %}
{%- endfor %}
{%- for lane in lanes %}
    let {{ lane }} = apply({% for view in loads %}values{{ view }}.{{ lane }}, {% endfor %});
{%- endfor %}
{% for view, _ in stores %}
    {%- set name = "view" ~ view %}
    {%- if accesses[view] == "quad" %}
    let at{{ view }} = {{ name }}_at(place_x);
    let results{{ view }} = vec4(x.{{ name }}, y.{{ name }}, z.{{ name }}, w.{{ name }});
        {%- if not ragged %}
    {{ name }}_store_quad(quad_of(at{{ view }}), results{{ view }});
        {%- else %}
    if inside.w {
        {{ name }}_store_quad(quad_of(at{{ view }}), results{{ view }});
    } else {
            {%- if bindings[name].dtype == "u32" %}
        // No other invocation touches this quad, so its other words can be written back.
        {{ name }}_store_quad(quad_of(at{{ view }}), select({{ name }}_quad(quad_of(at{{ view }})), results{{ view }}, inside));
            {%- else %}
                {%- for lane in "xyz" %}
        if inside.{{ lane }} { {{ name }}_store(at{{ view }} + {{ loop.index0 }}u, {{ lane }}.{{ name }}); }
                {%- endfor %}
            {%- endif %}
    }
        {%- endif %}
    {%- else %}
        {%- for lane in lanes %}
    {{ "if inside." ~ lane ~ " { " if ragged }}{{ name }}_store({{ name }}_at(place_{{ lane }}), {{ lane }}.{{ name }});{{ " }" if ragged }}
        {%- endfor %}
    {%- endif %}
{%- endfor %}
}
