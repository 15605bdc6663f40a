// Attention for GPUs, 128 positions at a time. First an invocation is a position, and scores its key against all the
// tile's queries. Then it is a 16-byte piece of the values, and weights that for all of them. So each key and value
// is read once a tile. A vec4 here is one number for each of a band of four queries.
{% set bands = range(queries // 4) %}

const QUERIES = {{ queries }}u;
const SIZE = 128u;
const LEAST_SHARE = SIZE;
const PHASES = SIZE / OCTETS;  // positions whose values are read at once

var<workgroup> shared_tile: Tile;
var<workgroup> query_tile: array<array<vec4f, QUADS>, QUERIES>;
var<workgroup> exchange: array<array<vec4f, SIZE>, 3>;
var<workgroup> maxima: array<array<vec4f, 16>, 2>;

fn band_scores(band: u32, quad: u32, key: vec4f) -> vec4f {
    let first = band * 4u;
    return key * mat4x4f(
        query_tile[first][quad], query_tile[first + 1u][quad], query_tile[first + 2u][quad], query_tile[first + 3u][quad],
    );
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    if group_index(workgroup) >= params.workgroups {
        return;
    }
    if local == 0u {
        shared_tile = tile_of(group_index(workgroup));
    }
    let tile = workgroupUniformLoad(&shared_tile);
    for (var i = local; i < QUERIES * QUADS; i += SIZE) {
        query_tile[i / QUADS][i % QUADS] = query_heads_quad(query_of(tile, i / QUADS).index * QUADS + i % QUADS);
    }
    let octet = local % OCTETS;
    let phase = local / OCTETS;
{%- for q in range(queries) %}
    let query{{ q }} = query_of(tile, {{ q }}u);
    let earlier{{ q }} = resumed(partial_at(tile, query{{ q }}), vec4f(LOWEST, 0.0, 0.0, 0.0));
    var sum{{ q }} = mat2x4f();
{%- endfor %}
{%- for b in bands %}
    var largest{{ b }} = vec4f({% for q in range(4 * b, 4 * b + 4) %}earlier{{ q }}.x, {% endfor %});
    var total{{ b }} = vec4f();
{%- endfor %}

    for (var start = tile.start; start < tile.stop; start += SIZE) {
        workgroupBarrier();
        let position = start + local;
        let key = key_at(tile, min(position, tile.stop - 1u));
{%- for b in bands %}
        var scores{{ b }} = vec4f();
{%- endfor %}
        for (var i = 0u; i < OCTETS; i++) {
            let piece = cached(key + i);
{%- for b in bands %}
            scores{{ b }} += band_scores({{ b }}u, 2u * i, piece[0]) + band_scores({{ b }}u, 2u * i + 1u, piece[1]);
{%- endfor %}
        }
{%- for b in bands %}
        let visible{{ b }} = vec4({% for q in range(4 * b, 4 * b + 4) %}sees(query{{ q }}.position, position) && position < tile.stop, {% endfor %});
        scores{{ b }} = select(vec4f(LOWEST), scores{{ b }}, visible{{ b }});
        exchange[{{ b }}][local] = scores{{ b }};
{%- endfor %}

        workgroupBarrier();
        if local < QUERIES * 4u {
            var most = vec4f(LOWEST);
            for (var i = local % 16u; i < SIZE; i += 16u) {
                most = max(most, exchange[local / 16u][i]);
            }
            maxima[local / 16u][local % 16u] = most;
        }
        workgroupBarrier();
{%- for b in bands %}
        let before{{ b }} = largest{{ b }};
        for (var i = 0u; i < 16u; i++) {
            largest{{ b }} = max(largest{{ b }}, maxima[{{ b }}][i]);
        }
        exchange[{{ b }}][local] = select(vec4f(), exp(scores{{ b }} - largest{{ b }}), visible{{ b }});
        let decay{{ b }} = exp(before{{ b }} - largest{{ b }});
        total{{ b }} *= decay{{ b }};
    {%- for i in range(4) %}
        sum{{ 4 * b + i }} *= decay{{ b }}[{{ i }}];
    {%- endfor %}
{%- endfor %}

        workgroupBarrier();
        for (var i = phase; phase < PHASES && i < min(SIZE, tile.stop - start); i += PHASES) {
            let piece = cached(key_at(tile, start + i) + OCTETS + octet);
{%- for b in bands %}
            let weights{{ b }} = exchange[{{ b }}][i];
            total{{ b }} += weights{{ b }};
    {%- for i in range(4) %}
            sum{{ 4 * b + i }} += piece * weights{{ b }}[{{ i }}];
    {%- endfor %}
{%- endfor %}
        }
    }

    storageBarrier();  // everyone has read the earlier partials
{%- for q in range(queries) %}
    store(tile, query{{ q }}, local, earlier{{ q }}.xy, largest{{ q // 4 }}[{{ q % 4 }}], total{{ q // 4 }}[{{ q % 4 }}], sum{{ q }});
{%- endfor %}
}

// Add up one query's phases, and the earlier partial result.
fn store(tile: Tile, query: Query, local: u32, earlier: vec2f, largest: f32, total: f32, sum: mat2x4f) {
    workgroupBarrier();
    exchange[0][local] = sum[0];
    exchange[1][local] = sum[1];
    exchange[2][local] = vec4f(0.0, total, 0.0, 0.0);
    workgroupBarrier();
    let partial = partial_at(tile, query);
    let decay = exp(earlier.x - largest);
    for (var quad = local; query.exists && quad <= QUADS; quad += SIZE) {
        var result = vec4f(largest, earlier.y * decay, 0.0, 0.0);
        var source = vec2u(2u, 0u);
        if quad > 0u {
            result = resumed(partial + quad, vec4f()) * decay;
            source = vec2u((quad - 1u) % 2u, (quad - 1u) / 2u);
        }
        for (var phase = 0u; phase < PHASES; phase++) {
            result += exchange[source.x][phase * OCTETS + source.y];
        }
        partials_store_quad(partial + quad, result);
    }
}

{% include "attention/common.wgsl" %}
