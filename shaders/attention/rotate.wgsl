// Rotates the queries, and moves the keys and values into the cache. A team takes one head of one token.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}
{{- use("attention/rope.wgsl") }}
{%- if cache_dtype == "q8_0" %}

// `max` may drop a NaN, so a number stands for it.
const NOT_A_NUMBER = 3e38;

fn magnitudes(values: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(values) & vec4u(0x7fffffffu);
    return select(min(abs(values), vec4f(1e38)), vec4f(NOT_A_NUMBER), bits > vec4u(0x7f800000u));
}

fn scale_bits(largest: f32) -> u32 {
    return select(cache_bits(largest), 0x7e00u, largest >= NOT_A_NUMBER);
}

// The 64 dimensions from the octet `first`, which share one word of scales.
fn store_bytes(head: Head, at: u32, first: u32, stores: bool, local: u32) {
    let end = select(0u, min(first + 8u, OCTETS), stores);
    var own = vec2f();
    for (var turn = 0u; turn < 8u; turn += LANES) {  // FXC wants the same number of turns for all, before a barrier
        let octet = first + turn + local % LANES;
        if octet < end {
            let values = rotated_octet(head, octet);
            let four = max(magnitudes(values[0]), magnitudes(values[1]));
            let largest = max(max(four.x, four.y), max(four.z, four.w));
            own = max(own, select(vec2f(0.0, largest), vec2f(largest, 0.0), octet < first + 4u));
        }
    }
    let largest = team_max(vec4f(own, 0.0, 0.0), local);
    let word = scale_bits(largest.x) | (scale_bits(largest.y) << 16u);
    let factors = 1.0 / max(unpack2x16float(word), vec2f(1e-30));
    for (var octet = first + local % LANES; octet < end; octet += LANES) {
        let values = rotated_octet(head, octet) * select(factors.y, factors.x, octet < first + 4u);
        cache_store(at + 2u * octet, pack4x8snorm(values[0]));
        cache_store(at + 2u * octet + 1u, pack4x8snorm(values[1]));
        if octet == first {
            cache_store(at + QUADS + first / 8u, word);
        }
    }
}
{%- endif %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let all_heads = params.heads + 2u * params.stored_heads;
    let row = team_row(workgroup, local);
    let token = min(row / all_heads, params.tokens - 1u);
    let column = row % all_heads;
    let kind = u32(column >= params.heads) + u32(column >= params.heads + params.kv_heads);
    let index = select(column, (column - params.heads) % params.kv_heads, kind != QUERY);
    var head = head_of(token, kind, index);
{%- if norm_weights %}
    head.factor = norm_factor(head, team_sum(vec4f(sum_of_squares(head, local % LANES, LANES)), local).x);
{%- endif %}

    let exists = row < params.tokens * all_heads && head.info.exists;
    let key = key_at(head.info.table, head.info.position, index);
    let at = key + (kind - KEY) * STORED_SIZE;
    let stores = exists && kind != QUERY && key != ELSEWHERE;
{%- if cache_dtype == "q8_0" %}
    for (var first = 0u; first < OCTETS; first += 8u) {
        store_bytes(head, at, first, stores, local);
    }
    let end = select(0u, OCTETS, exists && kind == QUERY);
{%- else %}
    let end = select(0u, OCTETS, stores || (exists && kind == QUERY));
{%- endif %}
    for (var octet = local % LANES; octet < end; octet += LANES) {
        let values = rotated_octet(head, octet);
        if kind == QUERY {
            let quad = (token * params.heads + index) * QUADS + 2u * octet;
            queries_store_quad(quad, values[0]);
            queries_store_quad(quad + 1u, values[1]);
        }{% if cache_dtype == "f16" %} else {
            cache_store_quad(at + octet, as_halves(values));
        }{% endif %}
    }
}
