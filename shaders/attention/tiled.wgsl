// Attention for GPUs. An invocation serves a band of four queries, and a vec4 here has one number for each of them.
// A band's team takes STEP positions at a time. First each member scores KEYS keys. Then it takes one octet of the
// values, and weights that. Neighbouring invocations are different bands, so they share each load of a key or a value.
{{- use("attention/merge.wgsl") }}
{#- Loads that are in flight together. Decoding has few workgroups, so nothing else hides their latency. #}
{% set octets = padded_size // 8 %}
{% set key_loads = 1 if queries > 4 or octets % 2 else 2 if octets % 4 else 4 %}
{% set value_loads = 4 if queries == 4 else 2 %}

const SIZE = 128u;
const KEYS = {{ keys }}u;
const BANDS = QUERIES / 4u;
const TEAM = SIZE / BANDS;
const STEP = TEAM * KEYS;
const PHASES = TEAM / OCTETS;  // positions whose values are read at once

var<workgroup> shared_tile: Tile;
var<workgroup> exchange: array<vec4f, SIZE * max(KEYS, 2u)>;
var<workgroup> totals: array<vec4f, SIZE>;
var<workgroup> key_starts: array<u32, STEP>;

fn band_quads(band: u32, quad: u32) -> mat4x4f {
    let at = quad * QUERIES + band;
    return mat4x4f(query_tile[at], query_tile[at + BANDS], query_tile[at + 2u * BANDS], query_tile[at + 3u * BANDS]);
}

// Zeros for a key that another pass visits.
fn load_if_here(key: u32, offset: u32, octet: u32) -> vec4u {
{%- if in_passes %}
    return select(vec4u(), load_octet(select(0u, key, key != ELSEWHERE) + offset, octet), key != ELSEWHERE);
{%- else %}
    return load_octet(key + offset, octet);
{%- endif %}
}

fn team_largest(own: vec4f, local: u32) -> vec4f {
    totals[local] = own;
    workgroupBarrier();
{%- if queries < 32 %}
    if local < 16u * BANDS {
        var most = own;
        for (var i = local + 16u * BANDS; i < SIZE; i += 16u * BANDS) {
            most = max(most, totals[i]);
        }
        totals[local] = most;
    }
    workgroupBarrier();
{%- endif %}
    var most = own;
    for (var i = local % BANDS; i < 16u * BANDS; i += BANDS) {
        most = max(most, totals[i]);
    }
    return most;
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
    stage_queries(tile, local);
    let band = local % BANDS;
    let member = local / BANDS;
    let octet = member % OCTETS;
    let phase = member / OCTETS;
    let ahead = vec4u({% for q in range(4) %}query_of(tile, {{ q }}u * BANDS + band).ahead, {% endfor %});
    let ends = vec4u({% for q in range(4) %}query_of(tile, {{ q }}u * BANDS + band).position, {% endfor %}) + ahead;
    var largest = vec4f(LOWEST);
    var total = vec4f();
{%- for q in range(4) %}
    var sum{{ q }} = mat2x4f();
{%- endfor %}

    // Where steps start at multiples of STEP, a query adds up its window in one order, whichever tile it is in.
    let lead = select(0u, tile.start % STEP, params.aligns_steps != 0u && tile.start < tile.stop);
    for (var start = tile.start - lead; start < tile.stop; start += STEP) {
{%- for k in range(keys) %}
        let key{{ k }} = key_at(tile.table, clamp(start + {{ k }}u * TEAM + member, tile.start, tile.stop - 1u), tile.kv_head);
        var scores{{ k }} = vec4f();
{%- endfor %}
        for (var i = 0u; i < params.octets; i += {{ key_loads }}u) {  // with a constant, AMD unrolls it all
{%- for n in range(key_loads) %}{% for k in range(keys) %}
            let piece{{ n }}_{{ k }} = load_if_here(key{{ k }}, 0u, i + {{ n }}u);
{%- endfor %}{% endfor %}
{%- for n in range(key_loads) %}{% for half in range(2) %}
            let quads{{ n }}_{{ half }} = band_quads(band, 2u * i + {{ 2 * n + half }}u);
    {%- for k in range(keys) %}
            scores{{ k }} += unpacked(piece{{ n }}_{{ k }})[{{ half }}] * quads{{ n }}_{{ half }};
    {%- endfor %}
{%- endfor %}{% endfor %}
        }
        var own = largest;
{%- for k in range(keys) %}
        let position{{ k }} = start + {{ k }}u * TEAM + member;
        let is_here{{ k }} = position{{ k }} - tile.start < tile.stop - tile.start && key{{ k }} != ELSEWHERE;
        let visible{{ k }} = ends - position{{ k }} < select(vec4u(), params.window + ahead, is_here{{ k }});
        own = max(own, select(vec4f(LOWEST), scores{{ k }}, visible{{ k }}));
{%- endfor %}

        let before = largest;
        largest = team_largest(own, local);  // after its barrier, everyone has read the earlier step's weights
        let decay = exp(before - largest);
        total *= decay;
{%- for q in range(4) %}
        sum{{ q }} *= decay[{{ q }}];
{%- endfor %}
{%- for k in range(keys) %}
        exchange[{{ k }}u * SIZE + local] = select(vec4f(), exp(scores{{ k }} - largest), visible{{ k }});
        if band == 0u {
            key_starts[{{ k }}u * TEAM + member] = key{{ k }};
        }
{%- endfor %}

        workgroupBarrier();
        let count = min(STEP, tile.stop - start);
        for (var first = phase; phase < PHASES && first < count; first += {{ value_loads }}u * PHASES) {
{%- for n in range(value_loads) %}
            let i{{ n }} = min(first + {{ n }}u * PHASES, count - 1u);
            let piece{{ n }} = load_if_here(key_starts[i{{ n }}], STORED_SIZE, octet);
{%- endfor %}
{%- for n in range(value_loads) %}
            let weights{{ n }} = select(vec4f(), exchange[i{{ n }} * BANDS + band], first + {{ n }}u * PHASES < count);
            let value{{ n }} = unpacked(piece{{ n }});
            total += weights{{ n }};
    {%- for q in range(4) %}
            sum{{ q }} += value{{ n }} * weights{{ n }}[{{ q }}];
    {%- endfor %}
{%- endfor %}
        }
    }

    totals[local] = total;
    workgroupBarrier();
    total = vec4f();
    for (var i = 0u; i < PHASES; i++) {
        total += totals[i * OCTETS * BANDS + band];
    }
{%- for q in range(4) %}
    store({{ q }}u * BANDS + band, local, vec2f(largest[{{ q }}], total[{{ q }}]), sum{{ q }});
{%- endfor %}
}

// The first phase adds up one query's sums from the others, and any earlier partial result.
fn store(offset: u32, local: u32, softmax: vec2f, own: mat2x4f) {
    let query = query_of(shared_tile, offset);
    let partial = partial_at(shared_tile, query);
    let earlier = resumed(partial, vec4f(LOWEST, 0.0, 0.0, 0.0));
{%- if in_passes %}
    storageBarrier();
{%- endif %}
    workgroupBarrier();
    exchange[local] = own[0];
    exchange[SIZE + local] = own[1];
    workgroupBarrier();
    let octet = local / BANDS;
    if query.exists && octet < OCTETS {
        var sum = own;
        for (var i = local + OCTETS * BANDS; i < PHASES * OCTETS * BANDS; i += OCTETS * BANDS) {
            sum += mat2x4f(exchange[i], exchange[SIZE + i]);
        }
{%- if output %}
        store_output(query, octet, sum, softmax.y);
{%- else %}
        let factors = merge_factors(earlier.xy, softmax);
        let at = partial + 1u + 2u * octet;
        partials_store_quad(at, merged_sums(resumed(at, vec4f()), sum[0], factors));
        partials_store_quad(at + 1u, merged_sums(resumed(at + 1u, vec4f()), sum[1], factors));
        if octet == 0u {
            partials_store_quad(partial, vec4f(merged_softmax(earlier.xy, softmax, factors), 0.0, 0.0));
        }
{%- endif %}
    }
}

{% include "attention/common.wgsl" %}
