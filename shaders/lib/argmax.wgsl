// The largest value and its first index, over a workgroup of SIZE. Floats are compared as integers, which orders
// infinities the same way on every driver. A NaN of either sign is the largest.

fn rank_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u && bits <= 0xff800000u);
}

fn value_of(rank: u32) -> f32 {
    return bitcast<f32>(select(~rank, rank & 0x7fffffffu, rank >= 0x80000000u));
}

// A candidate is (rank, index).
const NO_CANDIDATE = vec2u(0u, 0xffffffffu);

fn better(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}

var<workgroup> candidates: array<vec2u, SIZE>;

fn best_of(own: vec2u, local: u32) -> vec2u {
    candidates[local] = own;
    for (var step = SIZE / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if local < step {
            candidates[local] = better(candidates[local], candidates[local + step]);
        }
    }
    return workgroupUniformLoad(&candidates[0]);
}
