// The first half of what LoRAs add to many tokens: low = a · norm(input), where each tile of tokens has its own a.
// A workgroup has one tile and four ranks. A token's sums have one order, wherever it lies and whatever lies beside it.
override WORKGROUP_SIZE: u32 = 128u;
override LANES: u32 = WORKGROUP_SIZE;
{{ use("lib/reduce.wgsl") }}
{{ use("lib/lora.wgsl") }}

{% for name in ["input", "norm_weight"] if name == "input" or norm_weight -%}
fn {{ name }}_columns(row: u32, quad: u32) -> vec4f {
{%- if aligned %}
    return {{ name }}_quad(row * (params.columns / 4u) + quad);
{%- else %}
    let columns = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let at = row * params.columns + min(columns, vec4u(params.columns - 1u));
    let values = vec4f({{ name }}_load(at.x), {{ name }}_load(at.y), {{ name }}_load(at.z), {{ name }}_load(at.w));
    return select(vec4f(), values, columns < vec4u(params.columns));
{%- endif %}
}

{% endfor -%}
@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) / params.rank_quads;
    let ranks = group_index(workgroup) % params.rank_quads;
    let tile = tile_at(min(index, params.tile_count - 1u));
    if index >= params.tile_count || tile.count == 0u || ranks >= tile.rank_quads {
        return;
    }
    let quads = (params.columns + 3u) / 4u;
{%- for t in range(tile_tokens) %}
    let token{{ t }} = tile.first + min({{ t }}u, tile.count - 1u);
    var sums{{ t }} = vec4f();
{%- if norm_weight %}
    var squares{{ t }} = 0.0;
{%- endif %}
{%- endfor %}
    for (var quad = local; quad < quads; quad += WORKGROUP_SIZE) {
        let block = a_block(tile.a + 4u * ranks * quads + quad, quads);
{%- if norm_weight %}
        let weight = norm_weight_columns(0u, quad);
{%- endif %}
{%- for t in range(tile_tokens) %}
        let raw{{ t }} = input_columns(token{{ t }}, quad);
{%- if norm_weight %}
        sums{{ t }} += (raw{{ t }} * weight) * block;
        squares{{ t }} += dot(raw{{ t }}, raw{{ t }});
{%- else %}
        sums{{ t }} += raw{{ t }} * block;
{%- endif %}
{%- endfor %}
    }
{%- if norm_weight %}
{%- for four in range(tile_tokens) | batch(4, 0) %}
    let squared{{ loop.index0 }} = team_sum(vec4f(squares{{ four | join(", squares") }}), local);
    let factors{{ loop.index0 }} = inverseSqrt(squared{{ loop.index0 }} / f32(params.columns) + params.eps);
{%- endfor %}
{%- endif %}
{%- for t in range(tile_tokens) %}
    let total{{ t }} = team_sum(sums{{ t }}, local){{ " * factors%d[%d]" % (t // 4, t % 4) if norm_weight }};
    if local == 0u && {{ t }}u < tile.count {
        low_store_quad(token{{ t }} * params.rank_quads + ranks, total{{ t }});
    }
{%- endfor %}
}
