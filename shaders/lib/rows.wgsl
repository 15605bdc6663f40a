{# Kernels that reduce over each row and then use the result. On a GPU a team of lanes shares a row. On a software
   adapter, where a barrier is a switch of coroutines, an invocation has the row to itself. #}

{% macro prelude(teams) -%}
override WORKGROUP_SIZE: u32 = 256u;
override LANES: u32 = 256u;
{%- if teams %}{{ use("lib/reduce.wgsl") }}{% else %}

fn team_sum(value: vec4f, local: u32) -> vec4f {
    return value;
}

fn team_max(value: vec4f, local: u32) -> vec4f {
    return value;
}
{%- endif %}

fn team_row(workgroup: vec3u, local: u32) -> u32 {
    return group_index(workgroup) * (WORKGROUP_SIZE / LANES) + local / LANES;
}
{%- endmacro %}
