// Attention for software adapters: an invocation is one query, held in registers. The workgroup walks the positions
// together, so every key and value is a broadcast load. With an `output` it has seen them all, and ends the sum itself.

const QUERIES = {{ queries }}u;
const LEAST_SHARE = 16u;

@compute @workgroup_size(QUERIES)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    if group_index(workgroup) >= params.workgroups {
        return;
    }
    let tile = tile_of(group_index(workgroup));
    let query = query_of(tile, local);
    let partial = partial_at(tile, query);
    var softmax = resumed(partial, vec4f(LOWEST, 0.0, 0.0, 0.0)).xy;
{%- for q in range(padded_size // 4) %}
    let query{{ q }} = query_heads_quad(query.index * QUADS + {{ q }}u);
    var sum{{ q }} = resumed(partial + {{ q + 1 }}u, vec4f());
{%- endfor %}

    for (var position = tile.start; position < tile.stop; position++) {
        let at = key_at(tile, position);
        var products = vec4f();
{%- for o in range(padded_size // 8) %}
        let key{{ o }} = cached(at + {{ o }}u);
        products += key{{ o }}[0] * query{{ 2 * o }} + key{{ o }}[1] * query{{ 2 * o + 1 }};
{%- endfor %}
        let visible = sees(query.position, position);
        let score = select(LOWEST, dot(products, vec4f(1.0)), visible);
        let largest = max(softmax.x, score);
        let decay = exp(softmax.x - largest);
        let weight = select(0.0, exp(score - largest), visible);
        softmax = vec2f(largest, softmax.y * decay + weight);
{%- for o in range(padded_size // 8) %}
        let value{{ o }} = cached(at + OCTETS + {{ o }}u);
        sum{{ 2 * o }} = sum{{ 2 * o }} * decay + value{{ o }}[0] * weight;
        sum{{ 2 * o + 1 }} = sum{{ 2 * o + 1 }} * decay + value{{ o }}[1] * weight;
{%- endfor %}
    }

    if query.exists {
{%- if output %}
    {%- for i in range(head_size) %}
        output_store(query.index * {{ head_size }}u + {{ i }}u, sum{{ i // 4 }}[{{ i % 4 }}] / softmax.y);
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
