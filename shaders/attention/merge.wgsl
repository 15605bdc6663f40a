// Joining the partial results of two stretches of positions. Passes and splits both use this, and so give the same bits.

// A softmax is (largest score, sum of weights). This gives the factors of the earlier sums and of the later ones.
fn merge_factors(earlier: vec2f, later: vec2f) -> vec2f {
    return exp(vec2f(earlier.x, later.x) - max(earlier.x, later.x));
}

fn merged_sums(earlier: vec4f, later: vec4f, factors: vec2f) -> vec4f {
    return fma(earlier, factors.xxxx, later * factors.y);
}

fn merged_softmax(earlier: vec2f, later: vec2f, factors: vec2f) -> vec2f {
    return vec2f(max(earlier.x, later.x), fma(earlier.y, factors.x, later.y * factors.y));
}
