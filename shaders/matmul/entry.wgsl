// Where every schedule of the matrix product starts: which weight, rows and tokens a workgroup has. A schedule supplies
// TOKENS, GROUP_ROWS and one `matmul_N` for each entry of `products`: the gate and up pair of an FFN, or each of up to
// three weights whose outputs lie side by side.

// The same for a whole workgroup, so barriers may depend on it.
struct Tile {
    token: u32,      // the workgroup's first
    row: u32,        // likewise, within its weight
    end_token: u32,  // it takes no token from here on
    end_row: u32,    // nor any row
    column: u32,     // of the output, for the weight's row 0
    split: u32,      // which share of the sum it takes
    subgroup_size: u32,
}

{% if routes and transposed -%}
// The stored row of a term of the sum. In a transposed stack the experts follow one another along the sum.
fn stored_row(term: u32) -> u32 {
    return (expert - params.first_expert) * params.columns + min(term, params.columns - 1u);
}

{% elif transposed -%}
// The stored row of a term of the sum. A term past the end meets an activation of zero.
fn stored_row(term: u32) -> u32 {
    return min(term, params.columns - 1u);
}

{% endif -%}
@compute @workgroup_size(WORKGROUP_SIZE){{ " @subgroup_size(%d)" % units.lanes if units }}
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(local_invocation_index) local: u32,
{%- if subgroups %}
    @builtin(subgroup_size) subgroup_size: u32,
{%- elif units %}
    @builtin(subgroup_id) subgroup_id: u32,
{%- endif %}
) {
{%- if units %}
    subgroup = subgroup_id;
{%- endif %}
    let shuffle_size = {{ "subgroup_size" if subgroups else "1u" }};
{%- if routes %}
    // The weight is a stack of experts. A route is an expert, and the first and the end of the tokens that go to it.
    let index = group_index(workgroup);
    let route = routes_quad(index % params.route_count);
    let first_row = {{ "0u" if transposed else "(route.x - params.first_expert) * params.width" }};
    let row = index / params.route_count * GROUP_ROWS;
    expert = route.x;
    if route.x - params.first_expert < params.experts && route.y < route.z && row < params.width {
        matmul_0(Tile(route.y, first_row + row, route.z, first_row + params.width, 0u - first_row, 0u, shuffle_size), local);
    }
{%- else %}
    let splits = {{ "params.splits" if partials else "1u" }};
    let split = group_index(workgroup) % splits;
    let index = group_index(workgroup) / splits;
    // Neighbouring workgroups share rows, so that the weights are read from memory once.
    let token_tiles = (params.tokens + TOKENS - 1u) / TOKENS;
    let token = index % token_tiles * TOKENS;
    let row0 = index / token_tiles * GROUP_ROWS;
    let column0 = 0u;
{%- for weights in products[:-1] %}
    {%- set rows = "params." ~ weights[0] ~ "_rows" %}
    let row{{ loop.index }} = row{{ loop.index0 }} - ({{ rows }} + GROUP_ROWS - 1u) / GROUP_ROWS * GROUP_ROWS;
    let column{{ loop.index }} = column{{ loop.index0 }} + {{ rows }};
{%- endfor %}
    // No early return: FXC would take the barriers after it to be in divergent flow.
    {% for weights in products %}{% set n = loop.index0 %}{% set rows = "params." ~ weights[0] ~ ("_columns" if transposed else "_rows") -%}
    if row{{ n }} < {{ rows }} {
        matmul_{{ n }}(Tile(token, row{{ n }}, params.tokens, {{ rows }}, column{{ n }}, split, shuffle_size), local);
    }{{ " else " if not loop.last }}
    {%- endfor %}
{%- endif %}
}
