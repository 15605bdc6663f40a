// The bits of the nearest bf16, with a tie going to the even one.
fn brain_float_bits(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan);
}
