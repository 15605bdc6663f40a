// Signs for four magnitudes at once, one in each byte of a word.

// Each byte is `zero` plus its magnitude, or minus that where its byte of `negative` is 1.
fn signed_bytes(magnitudes: u32, negative: u32, zero: u32) -> u32 {
    return zero * 0x01010101u + magnitudes - 2u * (magnitudes & (negative * 255u));
}
