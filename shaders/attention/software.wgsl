// Attention for software adapters: an invocation is one query, held in registers. The workgroup walks the positions
// together, so every key and value is a broadcast load.

const SIZE = QUERIES;

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    if group_index(workgroup) >= params.workgroups {
        return;
    }
    let tile = tile_of(group_index(workgroup));
    let query = query_of(tile, local);
    let partial = partial_at(tile, query);
    var softmax = resumed(partial, vec4f(LOWEST, 0.0, 0.0, 0.0)).xy;
{%- if projections is defined %}
    stage_queries(tile, local);
{%- endif %}
{%- for q in range(padded_size // 4) %}
    let query{{ q }} = {{ "query_tile[%du * QUERIES + local]" % q if projections is defined else "query_heads_quad(query.index * QUADS + %du)" % q }};
    var sum{{ q }} = resumed(partial + {{ q + 1 }}u, vec4f());
{%- endfor %}

    for (var position = tile.start; position < tile.stop; position++) {
        let at = key_at(tile.table, position, tile.kv_head);
{%- if in_passes %}
        if at == ELSEWHERE {
            continue;
        }
{%- endif %}
        var products = vec4f();
{%- for o in range(padded_size // 8) %}
        let key{{ o }} = unpacked(load_octet(at, {{ o }}u));
        products += key{{ o }}[0] * query{{ 2 * o }} + key{{ o }}[1] * query{{ 2 * o + 1 }};
{%- endfor %}
        let visible = sees(query, position);
        let score = select(LOWEST, dot(products, vec4f(1.0)), visible);
        let largest = max(softmax.x, score);
        let decay = exp(softmax.x - largest);
        let weight = select(0.0, exp(score - largest), visible);
        softmax = vec2f(largest, softmax.y * decay + weight);
{%- for o in range(padded_size // 8) %}
        let value{{ o }} = unpacked(load_octet(at + STORED_SIZE, {{ o }}u));
        sum{{ 2 * o }} = sum{{ 2 * o }} * decay + value{{ o }}[0] * weight;
        sum{{ 2 * o + 1 }} = sum{{ 2 * o + 1 }} * decay + value{{ o }}[1] * weight;
{%- endfor %}
    }

    if query.exists {
{%- if output %}
    {%- for i in range(head_size) %}
        output_store(query.index * HEAD_SIZE + {{ i }}u, sum{{ i // 4 }}[{{ i % 4 }}] / softmax.y);
    {%- endfor %}
{%- else %}
        partials_store_quad(partial, vec4f(softmax, 0.0, 0.0));
    {%- for q in range(padded_size // 4) %}
        partials_store_quad(partial + {{ q + 1 }}u, sum{{ q }});
    {%- endfor %}
{%- endif %}
    }
}

{% include "attention/common.wgsl" %}
