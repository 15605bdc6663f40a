// From the Q, K and V projections to attention's inputs: an RMSNorm of each head where the model has one, RoPE, and
// the move of keys and values into the f16 cache. A team takes one head of one token.
// Heads are padded with zeros to `padded_size`, so that attention can load 16 bytes at a time.
{% import "lib/rows.wgsl" as rows with context %}
{{ rows.prelude(teams) }}
{{- use("lib/positions.wgsl", "lib/half.wgsl") }}

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

struct Head {
    kind: u32,
    first: u32,
    factor: f32,
    info: TokenInfo,
}

fn normed(head: Head, dimension: u32) -> f32 {
    let value = projections_load(head.first + dimension) * head.factor;
{%- if norm_weights %}
    return value * norm_weights_load(head.kind * params.head_size + dimension);
{%- else %}
    return value;
{%- endif %}
}

// An f32 angle is too coarse at large positions. So the host gives (cos, sin) for the multiples of 128 and for the
// remainders, from f64, and the two rotations are composed.
fn rotation(info: TokenInfo, pair: u32) -> vec2f {
    let table = select(0u, params.long_angles, info.long_rope);
    let fine = 2u * ((table + info.position % 128u) * params.pairs + pair);
    let coarse = 2u * ((table + 128u + info.position / 128u) * params.pairs + pair);
    let a = vec2f(angles_load(fine), angles_load(fine + 1u));
    let b = vec2f(angles_load(coarse), angles_load(coarse + 1u));
    return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// Two neighbouring dimensions, from an even one.
fn rotated(head: Head, dimension: u32) -> vec2f {
    if dimension >= params.head_size {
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

// A value that f16 cannot hold becomes a NaN of its own, which reaches the logits and which the host can tell apart.
fn cache_bits(value: f32) -> u32 {
    let bits = half_bits(value);
    return select(bits, 0x7e01u, (bits & 0x7fffu) == 0x7c00u);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let all_heads = params.heads + 2u * params.kv_heads;
    let row = team_row(workgroup, local);
    let token = min(row / all_heads, params.tokens - 1u);
    let index = row % all_heads;
    let kind = u32(index >= params.heads) + u32(index >= params.heads + params.kv_heads);
    let kv_head = index - params.heads - select(0u, params.kv_heads, kind == VALUE);
    let column = select(index, params.first_value_head + kv_head, kind == VALUE) * params.head_size;
    var head = Head(kind, token * params.stride + column, 1.0, token_info(token));
{%- if norm_weights %}

    var squares = 0.0;
    for (var i = local % LANES; i < params.head_size; i += LANES) {
        let value = projections_load(head.first + i);
        squares += value * value;
    }
    let mean = team_sum(vec4f(squares), local).x / f32(params.head_size);
    if kind < params.normed_kinds {
        head.factor = inverseSqrt(mean + params.eps);
    }
{%- endif %}

    let cell = head.info.slot * params.capacity + head.info.position - params.first_cell;
    if row >= params.tokens * all_heads || (kind != QUERY && cell >= params.cells) {
        return;
    }
    let scale = params.scale * (1.0 + params.growth_beta * log(f32(1u + head.info.position / params.growth_period)));
    let words = params.padded_size / 2u;
    for (var word = local % LANES; word < words; word += LANES) {
        let pair = rotated(head, 2u * word);
        if kind == QUERY {
            let at = (token * params.heads + index) * params.padded_size + 2u * word;
            queries_store(at, pair.x * scale);
            queries_store(at + 1u, pair.y * scale);
        } else {
            let at = ((cell * params.kv_heads + kv_head) * 2u + kind - KEY) * words + word;
            cache_store(at, cache_bits(pair.x) | (cache_bits(pair.y) << 16u));
        }
    }
}
