// Attention over a prompt, on matrix units. A workgroup takes KEYS positions at a time. It multiplies its queries by
// their keys, turns the scores into weights, and multiplies those by the values. Heads pass in chunks of WIDTH dimensions.
// A shader cannot read a fragment's values, so each result goes through workgroup memory to a team for each query, which
// keeps that query's running softmax and its sums.
{% include "lib/matrix_units.wgsl" %}
{%- set subgroup_count = size // units.lanes %}
{%- set across = [64 // units.n, subgroup_count] | min %}
{%- set down = subgroup_count // across %}
{%- set query_fragments = range(queries // (down * units.m)) %}
{%- set column_fragments = range(64 // (across * units.n)) %}
{%- set chunks = range((padded_size + 63) // 64) %}
{%- set shares = range(8 * queries // size) %}{# octets of a chunk, or of the scores, for each member of a team #}

const SIZE = {{ size }}u;
const KEYS = 64u;
const WIDTH = 64u;
const TEAM = SIZE / QUERIES;
const DOWN = {{ down }}u;  // the subgroups form a grid, with the queries running down
const ACROSS = {{ across }}u;
const WEIGHT_UNIT = 16384.0;  // the largest weight, so that small ones keep their bits in f16
// Sizes count octets of f16 or quads of f32. A spare one at the end of each line spreads the lines over the banks.
const QUERY_PITCH = {{ chunks | length }}u * WIDTH / 8u + 1u;
const PITCH = WIDTH / 8u + 1u;
const RESULT_PITCH = WIDTH / 4u + 1u;

var<workgroup> shared_tile: Tile;
var<workgroup> query_halves: array<vec4u, QUERIES * QUERY_PITCH>;
var<workgroup> cache_halves: array<vec4u, KEYS * PITCH>;  // a chunk of the keys, or of the values
var<workgroup> weight_halves: array<vec4u, QUERIES * PITCH>;
var<workgroup> results: array<vec4f, QUERIES * RESULT_PITCH>;
var<workgroup> key_starts: array<u32, KEYS>;
var<private> own_query: u32;  // the subgroup's first in the tile
var<private> own_column: u32;  // and its first key or dimension

{% for name, combined in [("largest", "max(result, other)"), ("total", "result + other")] %}
fn team_{{ name }}(own: f32) -> f32 {
    var result = own;
    for (var step = 1u; step < TEAM; step *= 2u) {
        let other = subgroupShuffleXor(result, step);
        result = {{ combined }};
    }
    return result;
}
{% endfor %}

fn query_octet(query: Query, octet: u32) -> mat2x4f {
    let at = query.index * QUADS + 2u * min(octet, OCTETS - 1u);
    let is_real = octet < OCTETS;
    return mat2x4f(select(vec4f(), query_heads_quad(at), is_real), select(vec4f(), query_heads_quad(at + 1u), is_real));
}

// Returns the factor that undoes the scaling of the team's query.
fn stage_query(query: Query, local: u32) -> f32 {
    var largest = vec4f();
    for (var octet = local % TEAM; octet < OCTETS; octet += TEAM) {
        let values = query_octet(query, octet);
        largest = max(largest, max(abs(values[0]), abs(values[1])));
    }
    let scale = half_scale(team_largest(largest_of(largest)));
    for (var octet = local % TEAM; octet < QUERY_PITCH - 1u; octet += TEAM) {
        let values = query_octet(query, octet) * scale.x;
        query_halves[local / TEAM * QUERY_PITCH + octet] = pack_halves(values[0], values[1]);
    }
    return scale.y;
}

// Positions of another pass, and dimensions past the head's end, are read as zeros.
fn exists(start: u32, octet: u32) -> bool {
    return {{ "start != ELSEWHERE && octet < OCTETS" if in_passes or padded_size % 64 else "true" }};
}

// A line for each key.
fn stage_keys(chunk: u32, local: u32) {
    let octet = chunk * WIDTH / 8u + local % 8u;
{%- for first in range(0, 64, size // 8) %}
    let words{{ first }} = key_halves(key_starts[{{ first }}u + local / 8u], octet);
{%- endfor %}
{%- for first in range(0, 64, size // 8) %}
    cache_halves[({{ first }}u + local / 8u) * PITCH + local % 8u] = words{{ first }};
{%- endfor %}
}

// A line for each dimension, since drivers load a fragment across lines one value at a time. An invocation turns two
// dimensions of eight values.
fn stage_values(chunk: u32, local: u32) {
    let pair = chunk * WIDTH / 2u + local % 32u;
    for (var first = 0u; first < 8u; first += SIZE / 32u) {
        let eight = first + local / 32u;
{%- for i in range(8) %}
        let words{{ i }} = value_halves(key_starts[8u * eight + {{ i }}u], pair);
{%- endfor %}
        let even = vec4u(words0, words2, words4, words6);
        let odd = vec4u(words1, words3, words5, words7);
        cache_halves[2u * (local % 32u) * PITCH + eight] = (even & vec4u(0xffffu)) | (odd << vec4u(16u));
        cache_halves[(2u * (local % 32u) + 1u) * PITCH + eight] = (even >> vec4u(16u)) | (odd & vec4u(0xffff0000u));
    }
}

fn key_halves(start: u32, octet: u32) -> vec4u {
    let is_there = exists(start, octet);
    let words = load_octet(select(0u, start, is_there), select(0u, octet, is_there));
{%- if cache_dtype == "f16" %}
    return select(vec4u(), words, is_there);
{%- else %}
    let values = unpacked(words);
    return select(vec4u(), pack_halves(values[0], values[1]), is_there);
{%- endif %}
}

// Two dimensions of the value that follows the key at `start`.
fn value_halves(start: u32, wanted_pair: u32) -> u32 {
    let is_there = exists(start, wanted_pair / 4u);
    let at = select(0u, start, is_there) + STORED_SIZE;
    let pair = select(0u, wanted_pair, is_there);
{%- if cache_dtype == "f16" %}
    return select(0u, cache_load(4u * at + pair), is_there);
{%- else %}
    let scale = unpack2x16float(cache_load(at + QUADS + pair / 32u) >> (pair / 16u % 2u * 16u)).x;
    let values = unpack4x8snorm(cache_load(at + pair / 2u) >> (pair % 2u * 16u)).xy * scale;
    return select(0u, bitcast<u32>(vec2h(values)), is_there);
{%- endif %}
}

fn result_octet(local: u32, share: u32) -> mat2x4f {
    let at = local / TEAM * RESULT_PITCH + 2u * (share * TEAM + local % TEAM);
    return mat2x4f(results[at], results[at + 1u]);
}

{% macro zero_sums() %}
    {%- for i in query_fragments %}{% for j in column_fragments %}
            var sums{{ i }}_{{ j }} = Sums();
    {%- endfor %}{% endfor %}
{%- endmacro %}

{% macro multiply(left, pitch, first_octet) %}
    {%- for k in range(0, 64, units.k) %}
            {
        {%- for i in query_fragments %}
                let left{{ i }} = subgroupMatrixLoad<Left, row_major>(&{{ left }}, (own_query + {{ i }}u * M) * {{ pitch }} + {{ first_octet }} + {{ k // 8 }}u, {{ pitch }});
        {%- endfor %}
        {%- for j in column_fragments %}
                let right{{ j }} = subgroupMatrixLoad<Right, col_major>(&cache_halves, (own_column + {{ j }}u * N) * PITCH + {{ k // 8 }}u, PITCH);
            {%- for i in query_fragments %}
                sums{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(left{{ i }}, right{{ j }}, sums{{ i }}_{{ j }});
            {%- endfor %}
        {%- endfor %}
            }
    {%- endfor %}
{%- endmacro %}

{% macro store_sums() %}
    {%- for i in query_fragments %}{% for j in column_fragments %}
            subgroupMatrixStore<row_major>(&results, (own_query + {{ i }}u * M) * RESULT_PITCH + (own_column + {{ j }}u * N) / 4u, sums{{ i }}_{{ j }}, RESULT_PITCH);
    {%- endfor %}{% endfor %}
{%- endmacro %}

@compute @workgroup_size(SIZE) @subgroup_size({{ units.lanes }})
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    if group_index(workgroup) >= params.workgroups {
        return;
    }
    let local = subgroup % (DOWN * ACROSS) * {{ units.lanes }}u + lane % {{ units.lanes }}u;  // so a team is within one subgroup
    if local == 0u {
        shared_tile = tile_of(group_index(workgroup));
    }
    let tile = workgroupUniformLoad(&shared_tile);
    own_query = subgroup / ACROSS % DOWN * (QUERIES / DOWN);
    own_column = subgroup % ACROSS * (WIDTH / ACROSS);
    let query = query_of(tile, local / TEAM);
    let query_factor = stage_query(query, local);
    let partial = partial_at(tile, query);
    let earlier = resumed(partial, vec4f(LOWEST, 0.0, 0.0, 0.0));
    var largest = earlier.x;
    var total = earlier.y * WEIGHT_UNIT / f32(TEAM);  // this member's share
{%- for c in chunks %}{% for s in shares %}
    var output{{ c }}_{{ s }} = resumed_octet(partial, {{ 8 * c }}u + {{ s }}u * TEAM + local % TEAM);
{%- endfor %}{% endfor %}

    for (var start = tile.start; start < tile.stop; start += KEYS) {
        if local < KEYS {
            key_starts[local] = key_at(tile.table, min(start + local, tile.stop - 1u), tile.kv_head);
        }
        {
            {{- zero_sums() }}
            for (var chunk = 0u; 8u * chunk < params.octets; chunk++) {
                workgroupBarrier();
                stage_keys(chunk, local);
                workgroupBarrier();
                {{- multiply("query_halves", "QUERY_PITCH", "8u * chunk") | indent }}
            }
            {{- store_sums() }}
        }
        workgroupBarrier();

        var own = vec4f(largest);
{%- for s in shares %}{% for half in range(2) %}
        let keys{{ s }}_{{ half }} = 8u * ({{ s }}u * TEAM + local % TEAM) + {{ 4 * half }}u + vec4u(0u, 1u, 2u, 3u);
        let visible{{ s }}_{{ half }} = visible_among(keys{{ s }}_{{ half }}, start, tile.stop, query);
        let scores{{ s }}_{{ half }} = result_octet(local, {{ s }}u)[{{ half }}] * query_factor;
        own = max(own, select(vec4f(LOWEST), scores{{ s }}_{{ half }}, visible{{ s }}_{{ half }}));
{%- endfor %}{% endfor %}
        let before = largest;
        largest = team_largest(largest_of(own));
        let decay = exp(before - largest);
        total *= decay;
{%- for s in shares %}
    {%- for half in range(2) %}
        let weights{{ s }}_{{ half }} = select(vec4f(), exp(scores{{ s }}_{{ half }} - largest) * WEIGHT_UNIT, visible{{ s }}_{{ half }});
    {%- endfor %}
        total += dot(weights{{ s }}_0 + weights{{ s }}_1, vec4f(1.0));
        weight_halves[local / TEAM * PITCH + {{ s }}u * TEAM + local % TEAM] = pack_halves(weights{{ s }}_0, weights{{ s }}_1);
{%- endfor %}

        // The chunks' sums take turns in the first place, so the loop needs no array.
        for (var chunk = 0u; 8u * chunk < params.octets; chunk++) {
            stage_values(chunk, local);
            workgroupBarrier();
            {{- zero_sums() }}
            {{- multiply("weight_halves", "PITCH", "0u") }}
            {{- store_sums() }}
            workgroupBarrier();
    {%- for s in shares %}
            let updated{{ s }} = output0_{{ s }} * decay + result_octet(local, {{ s }}u);
        {%- for c in chunks[1:] %}
            output{{ c - 1 }}_{{ s }} = output{{ c }}_{{ s }};
        {%- endfor %}
            output{{ chunks[-1] }}_{{ s }} = updated{{ s }};
    {%- endfor %}
        }
    }

    let softmax = vec2f(largest, team_total(total));
{%- if in_passes %}
    storageBarrier();  // everyone has read the earlier result
{%- endif %}
{%- for c in chunks %}{% for s in shares %}
    store(query, partial, {{ 8 * c }}u + {{ s }}u * TEAM + local % TEAM, softmax, output{{ c }}_{{ s }});
{%- endfor %}{% endfor %}
}

// `keys` count from `start`.
fn visible_among(keys: vec4u, start: u32, stop: u32, query: Query) -> vec4<bool> {
    let in_window = query.position + query.ahead - start - keys < vec4u(params.window + query.ahead);
    let visible = in_window & (keys < vec4u(stop - start));
{%- if in_passes %}
    return visible & (vec4u(key_starts[keys.x], key_starts[keys.y], key_starts[keys.z], key_starts[keys.w]) != vec4u(ELSEWHERE));
{%- else %}
    return visible;
{%- endif %}
}

fn resumed_octet(partial: u32, octet: u32) -> mat2x4f {
    let at = partial + 1u + 2u * min(octet, OCTETS - 1u);
    return mat2x4f(resumed(at, vec4f()), resumed(at + 1u, vec4f())) * WEIGHT_UNIT;
}

fn store(query: Query, partial: u32, octet: u32, softmax: vec2f, sum: mat2x4f) {
    if query.exists && octet < OCTETS {
{%- if output %}
        store_output(query, octet, sum, softmax.y);
{%- else %}
        partials_store_quad(partial + 1u + 2u * octet, sum[0] / WEIGHT_UNIT);
        partials_store_quad(partial + 2u + 2u * octet, sum[1] / WEIGHT_UNIT);
        if octet == 0u {
            partials_store_quad(partial, vec4f(softmax.x, softmax.y / WEIGHT_UNIT, 0.0, 0.0));
        }
{%- endif %}
    }
}

{% include "attention/common.wgsl" %}
