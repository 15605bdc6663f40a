// The second half of what LoRAs add to many tokens: output = b · low + bias, where each tile of tokens has its own b.
// An invocation has one bundle of outputs, and reads its rows of b once for the whole tile.
override WORKGROUP_SIZE: u32 = 64u;
{{ use("lib/lora.wgsl") }}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let shares = (params.bundles + WORKGROUP_SIZE - 1u) / WORKGROUP_SIZE;
    let index = group_index(workgroup) / shares;
    let bundle = group_index(workgroup) % shares * WORKGROUP_SIZE + local;
    let tile = tile_at(min(index, params.tile_count - 1u));
    if index >= params.tile_count || tile.count == 0u || bundle >= params.bundles {
        return;
    }
    let rows = bundle_rows(bundle);
    let own = reach_load(tile.reach + bundle);  // The rest of these rows of b is zeros.
{%- for t in range(tile_tokens) %}
    let token{{ t }} = tile.first + min({{ t }}u, tile.count - 1u);
    var sums{{ t }} = vec4f();
{%- endfor %}
    for (var ranks = own & 0xffffu; ranks < (own >> 16u); ranks++) {
        let block = b_block(rows, tile.rank_quads, tile.b + ranks);
{%- for t in range(tile_tokens) %}
        sums{{ t }} += low_quad(token{{ t }} * params.rank_quads + ranks) * block;
{%- endfor %}
    }
{%- for t in range(tile_tokens) %}
    if {{ t }}u < tile.count {
        store_bundle(token{{ t }}, rows, sums{{ t }});
    }
{%- endfor %}
}
