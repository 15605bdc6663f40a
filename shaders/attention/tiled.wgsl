// Attention for GPUs, 128 positions at a time. First an invocation is a position, and scores its key against all the
// tile's queries. Then it is a 16-byte piece of the values, and weights that for all of them. So each key and value
// is read once a tile. A vec4 here is one number for each of a band of four queries.
{% set bands = range(queries // 4) %}
{#- Loads that are in flight together. Decoding has few workgroups, so nothing else hides their latency. #}
{% set value_loads = 8 if queries == 4 else 2 %}
{% set key_loads = value_loads if padded_size % (8 * value_loads) == 0 else 2 if padded_size % 16 == 0 else 1 %}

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
        for (var i = 0u; i < OCTETS; i += {{ key_loads }}u) {
{%- for n in range(key_loads) %}
            let piece{{ n }} = cached(key + i + {{ n }}u);
{%- endfor %}
{%- for n in range(key_loads) %}{% for b in bands %}{% for half in range(2) %}
            scores{{ b }} += band_scores({{ b }}u, 2u * i + {{ 2 * n + half }}u, piece{{ n }}[{{ half }}]);
{%- endfor %}{% endfor %}{% endfor %}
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
        let count = min(SIZE, tile.stop - start);
        for (var first = phase; phase < PHASES && first < count; first += {{ value_loads }}u * PHASES) {
{%- for n in range(value_loads) %}
            let i{{ n }} = first + {{ n }}u * PHASES;
            let piece{{ n }} = cached(key_at(tile, start + min(i{{ n }}, count - 1u)) + OCTETS + octet);
{%- endfor %}
{%- for n in range(value_loads) %}{% for b in bands %}
            let weights{{ b }}_{{ n }} = select(vec4f(), exchange[{{ b }}][min(i{{ n }}, count - 1u)], i{{ n }} < count);
            total{{ b }} += weights{{ b }}_{{ n }};
    {%- for i in range(4) %}
            sum{{ 4 * b + i }} += piece{{ n }} * weights{{ b }}_{{ n }}[{{ i }}];
    {%- endfor %}
{%- endfor %}{% endfor %}
        }
    }

    storageBarrier();  // everyone has read the earlier partials
{%- for q in range(queries) %}
    store(tile, query{{ q }}, local, earlier{{ q }}.xy, largest{{ q // 4 }}[{{ q % 4 }}], total{{ q // 4 }}[{{ q % 4 }}], sum{{ q }});
{%- endfor %}
}

// Add up one query's phases, and the earlier partial result. With an `output` there is none, and no more to come.
fn store(tile: Tile, query: Query, local: u32, earlier: vec2f, largest: f32, total: f32, sum: mat2x4f) {
    workgroupBarrier();
    exchange[0][local] = sum[0];
    exchange[1][local] = sum[1];
    exchange[2][local] = vec4f(0.0, total, 0.0, 0.0);
    workgroupBarrier();
{%- if output %}
    for (var i = local; query.exists && i < {{ head_size }}u; i += SIZE) {
        var sums = vec2f();
        for (var phase = 0u; phase < PHASES; phase++) {
            sums += vec2f(exchange[i / 4u % 2u][phase * OCTETS + i / 8u][i % 4u], exchange[2][phase * OCTETS].y);
        }
        output_store(query.index * {{ head_size }}u + i, sums.x / sums.y);
    }
{%- else %}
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
{%- endif %}
}

{% include "attention/common.wgsl" %}
