// A row of logits and its settings. The steps are transformers': temperature, top-k, top-p, min-p.
// Each filter is a floor under the logits, found without sorting.
{{- use("lib/threefry.wgsl", "lib/argmax.wgsl") }}

const SIZE = 256u;

struct Row {
    first: u32,
    top_k: u32,
    key: vec2u,
    temperature: f32,
    top_p: f32,
    min_p: f32,
}

fn row_of(index: u32) -> Row {
    let words = settings_quad(2u * index);  // the key, the number of the draw, top-k
    let floats = bitcast<vec4f>(settings_quad(2u * index + 1u));
    let key = threefry(words.xy, vec2u(0u, words.z));
    return Row(index * params.vocabulary, words.w, key, floats.x, floats.y, floats.z);
}

// Of a row's largest logit. With a NaN or an infinity there, no token can be drawn.
fn is_finite(rank: u32) -> bool {
    return rank > 0x007fffffu && rank < 0xff800000u;
}

// The bound keeps a logit of minus infinity, which is how a token is banned, out of the arithmetic.
fn bounded_value(rank: u32) -> f32 {
    return value_of(max(rank, rank_of(-1e30)));
}

// At most 0.
fn exponent(row: Row, rank: u32, largest: f32) -> f32 {
    return max(bounded_value(rank) - largest, -100.0 * row.temperature) / row.temperature;
}

// In fixed point, so that a sum is the same in any order.
fn fixed_mass(row: Row, rank: u32, largest: f32, scale: f32) -> u32 {
    return u32(exp(exponent(row, rank, largest)) * scale + 0.5);
}

// The best of a row's noisy candidates is a draw from the tokens that pass `floor` and min-p.
fn noisy_candidate(row: Row, token: u32, rank: u32, floor: u32, largest: f32) -> vec2u {
    let relative = exponent(row, rank, largest);
    if rank >= floor && (relative == 0.0 || exp(relative) >= row.min_p) {
        return vec2u(rank_of(relative + gumbel_from(random_bits(row.key, token))), token);
    }
    return NO_CANDIDATE;
}
