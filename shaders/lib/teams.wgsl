{# Kernels that walk the middle axis of [outer, length, inner]. That axis is cut into blocks, and each block of each
   column has a team of `lanes` invocations. They lie `spread` apart, so that neighbouring invocations read neighbouring
   values. On a software adapter a team is one invocation. #}

{% macro prelude(teams, size) -%}
const SIZE = {{ size }}u;

struct Place {
    team: u32,  // its index in [outer, blocks, inner]
    lane: u32,
    outer: u32,
    column: u32,
    first: u32,  // the block's rows, of which a team past the last has none
    end: u32,
}

fn place_of(workgroup: vec3u, local: u32) -> Place {
{%- if teams %}
    let within = local / (params.spread * params.lanes) * params.spread + local % params.spread;
    let team = group_index(workgroup) * (SIZE / params.lanes) + within;
    let lane = local / params.spread % params.lanes;
{%- else %}
    let team = group_index(workgroup) * SIZE + local;
    let lane = 0u;
{%- endif %}
    let first = team / params.inner % params.blocks * params.block;
    let end = select(0u, min(first + params.block, params.length), team < params.count);
    return Place(team, lane, team / params.inner / params.blocks, team % params.inner, first, end);
}
{%- endmacro %}
