// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), and draws from it.

fn threefry_round(x: vec2u, rotation: u32) -> vec2u {
    let sum = x.x + x.y;
    return vec2u(sum, ((x.y << rotation) | (x.y >> (32u - rotation))) ^ sum);
}

fn threefry_rounds(x: vec2u, r: vec4u) -> vec2u {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, r.x), r.y), r.z), r.w);
}

fn threefry(key: vec2u, counter: vec2u) -> vec2u {
    const ODD = vec4u(13u, 15u, 26u, 6u);
    const EVEN = vec4u(17u, 29u, 16u, 24u);
    let parity = key.x ^ key.y ^ 0x1bd11bdau;
    var x = threefry_rounds(counter + key, ODD) + vec2u(key.y, parity + 1u);
    x = threefry_rounds(x, EVEN) + vec2u(parity, key.x + 2u);
    x = threefry_rounds(x, ODD) + vec2u(key.x, key.y + 3u);
    x = threefry_rounds(x, EVEN) + vec2u(key.y, parity + 4u);
    return threefry_rounds(x, ODD) + vec2u(parity, key.x + 5u);
}

// Element `index` of a key's stream, as JAX numbers them.
fn random_bits(key: vec2u, index: u32) -> u32 {
    let words = threefry(key, vec2u(0u, index));
    return words.x ^ words.y;
}

// In [0, 1), from the top 23 bits.
fn uniform_from(bits: u32) -> f32 {
    return f32(bits >> 9u) * 0x1p-23f;
}

// WGSL's log is only accurate to 2^-21 near 1, where it may even have the wrong sign.
fn accurate_log(x: f32) -> f32 {
    let z = (x - 1.0) / (x + 1.0);
    let s = z * z;
    let series = 2.0 * z * (1.0 + s * (1.0 / 3.0 + s * (1.0 / 5.0 + s * (1.0 / 7.0 + s * (1.0 / 9.0 + s / 11.0)))));
    return select(log(x), series, abs(z) < 0.25);
}

// The index of the largest logit plus this noise is a draw from the softmax.
fn gumbel_from(bits: u32) -> f32 {
    return -log(-accurate_log(max(uniform_from(bits), 0x1p-126f)));
}
