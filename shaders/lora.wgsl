// What a LoRA adds to a product, for a few tokens: b · (a · norm(input)) + bias, in one dispatch.
// A workgroup has one token and a share of the outputs. Each works out a · norm(input) for itself, which is little.
// An invocation takes a bundle of outputs at a time. With `tiles`, each token is a tile, which names its own LoRA.
override WORKGROUP_SIZE: u32 = 256u;
override LANES: u32 = WORKGROUP_SIZE;
{{ use("lib/reduce.wgsl") }}
{{ use("lib/lora.wgsl") }}

var<workgroup> low: array<vec4f, 64>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let shares = (params.bundles + params.share - 1u) / params.share;
    let token = min(group_index(workgroup) / shares, params.tokens - 1u);
{%- if tiles %}
    let tile = tile_at(token);
    let rank_quads = tile.rank_quads;
{%- else %}
    let rank_quads = params.rank / 4u;
{%- endif %}
    let quads = params.columns / 4u;
    var squares = vec4f(1.0);  // A token with no LoRA sums none, and its factor must still be finite.
    for (var ranks = 0u; ranks < rank_quads; ranks++) {
        var sums = vec4f();
        squares = vec4f();
        for (var quad = local; quad < quads; quad += WORKGROUP_SIZE) {
            let raw = input_quad(token * quads + quad);
            let x = raw{{ " * norm_weight_quad(quad)" if norm_weight }};
            sums += x * a_block({{ "tile.a + " if tiles }}4u * ranks * quads + quad, quads);
            squares += raw * raw;
        }
        let total = team_sum(sums, local);
        if local == 0u {
            low[ranks] = total;
        }
    }
{%- if norm_weight %}
    let factor = inverseSqrt(dot(team_sum(squares, local), vec4f(1.0)) / f32(params.columns) + params.eps);
{%- else %}
    let factor = 1.0;
    workgroupBarrier();
{%- endif %}

    let first = group_index(workgroup) % shares * params.share;
    let end = min(first + params.share, params.bundles);
    for (var bundle = first + local; bundle < end; bundle += WORKGROUP_SIZE) {
        let rows = bundle_rows(bundle);
        let own = reach_load({{ "tile.reach + " if tiles }}bundle);  // The rest of these rows of b is zeros.
        var sums = vec4f();
        for (var ranks = own & 0xffffu; ranks < (own >> 16u); ranks++) {
            sums += low[ranks] * b_block(rows, rank_quads, {{ "tile.b + " if tiles }}ranks);
        }
        store_bundle(token, rows, sums * factor);
    }
}
