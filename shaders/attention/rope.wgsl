// One head of a token's Q, K and V, after its RMSNorm, where the model has one, and after RoPE.
{{- use("attention/cache.wgsl", "lib/half.wgsl") }}

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

struct Head {
    kind: u32,
    first: u32,
    factor: f32,  // the norm's
    info: TokenInfo,
}

// The values are the last heads of a row, so a row with none has its keys there.
fn head_of(token: u32, kind: u32, index: u32) -> Head {
    let start = select(kind * params.heads * HEAD_SIZE, params.stride - params.kv_heads * HEAD_SIZE, kind == VALUE);
    return Head(kind, token * params.stride + start + index * HEAD_SIZE, 1.0, token_info(token));
}

fn sum_of_squares(head: Head, lane: u32, lanes: u32) -> f32 {
    var squares = 0.0;
    for (var i = 2u * lane; i < HEAD_SIZE; i += 2u * lanes) {
        let pair = vec2f(projections_load(head.first + i), projections_load(head.first + i + 1u));
        squares += dot(pair, pair);
    }
    return squares;
}

fn norm_factor(head: Head, squares: f32) -> f32 {
    return select(1.0, inverseSqrt(squares / f32(HEAD_SIZE) + params.eps), head.kind < params.normed_kinds);
}

fn normed(head: Head, dimension: u32) -> f32 {
    let value = projections_load(head.first + dimension) * head.factor;
{%- if norm_weights %}
    return value * norm_weights_load(head.kind * HEAD_SIZE + dimension);
{%- else %}
    return value;
{%- endif %}
}

// With sections, the pairs take turns to follow an image's start, its rows and its columns.
fn turned_position(info: TokenInfo, pair: u32) -> u32 {
{%- if sections is defined %}
    let row = select(0u, info.row, pair % 3u == 1u && pair / 3u < {{ sections[1] }}u);
    let column = select(0u, info.column, pair % 3u == 2u && pair / 3u < {{ sections[2] }}u);
    return info.position - info.lag + row + column;
{%- else %}
    return info.position - info.lag;
{%- endif %}
}

// An f32 angle is too coarse at large positions. So the host gives (cos, sin) for the multiples of 128 and for the
// remainders, from f64, and the two rotations are composed.
fn rotation(info: TokenInfo, pair: u32) -> vec2f {
    let table = select(0u, params.long_angles, info.long_rope);
    let position = turned_position(info, pair);
    let fine = 2u * ((table + position % 128u) * params.pairs + pair);
    let coarse = 2u * ((table + 128u + position / 128u) * params.pairs + pair);
    let a = vec2f(angles_load(fine), angles_load(fine + 1u));
    let b = vec2f(angles_load(coarse), angles_load(coarse + 1u));
    return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// Two neighbouring dimensions, from an even one.
fn rotated_pair(head: Head, dimension: u32) -> vec2f {
    if dimension >= HEAD_SIZE {
        return vec2f();
    }
    let own = vec2f(normed(head, dimension), normed(head, dimension + 1u));
    if head.kind == VALUE || dimension >= 2u * params.pairs {
        return own;
    }
{%- if interleaved %}
    let cos_sin = rotation(head.info, dimension / 2u);
    return own * cos_sin.x + vec2f(-own.y, own.x) * cos_sin.y;
{%- else %}
    // Dimension i turns with dimension i + pairs.
    let dimensions = dimension + vec2u(0u, 1u);
    let early = dimensions < vec2u(params.pairs);
    let partners = select(dimensions - params.pairs, dimensions + params.pairs, early);
    let partner = vec2f(normed(head, partners.x), normed(head, partners.y));
    let first = rotation(head.info, min(dimensions.x, partners.x));
    let second = rotation(head.info, min(dimensions.y, partners.y));
    return own * vec2f(first.x, second.x) + select(partner, -partner, early) * vec2f(first.y, second.y);
{%- endif %}
}

// A query also has attention's scale.
fn rotated_octet(head: Head, octet: u32) -> mat2x4f {
    let growth = 1.0 + params.growth_beta * log(f32(1u + head.info.position / params.growth_period));
    var low = vec4f();
    var high = vec4f();
    for (var i = 0u; i < 8u; i += 2u) {
        low = vec4f(low.zw, high.xy);
        high = vec4f(high.zw, rotated_pair(head, 8u * octet + i));
    }
    return mat2x4f(low, high) * select(1.0, params.scale * growth, head.kind == QUERY);
}

// A value that f16 cannot hold becomes a NaN of its own, which reaches the logits and which the host can tell apart.
fn cache_bits(value: f32) -> u32 {
    let bits = half_bits(value);
    return select(bits, 0x7e01u, (bits & 0x7fffu) == 0x7c00u);
}

fn cache_word(pair: vec2f) -> u32 {
    return cache_bits(pair.x) | (cache_bits(pair.y) << 16u);
}

fn as_halves(octet: mat2x4f) -> vec4u {
    return vec4u(cache_word(octet[0].xy), cache_word(octet[0].zw), cache_word(octet[1].xy), cache_word(octet[1].zw));
}
