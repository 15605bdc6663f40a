// Keys that order values, for sorts and searches. Values are handled as their bits, so one shader serves every dtype.
{{- use("lib/math.wgsl") }}

// `flipped_bits` has the sign bit for an i32, and its inverse reverses the order.
fn key_of(bits: u32) -> u32 {
    return select(bits, sort_key(bitcast<f32>(bits)), params.is_float != 0u) ^ params.flipped_bits;
}
