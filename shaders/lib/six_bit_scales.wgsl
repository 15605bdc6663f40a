// The header of a Q4_K or Q5_K block. Runs 0 to 3 have their scales in the low six bits of the bytes of word 1, and
// their minima likewise in word 2. Runs 4 to 7 have the two top bits of those bytes, above a nibble of word 3.
fn six_bit_scales(header: vec4u, run: u32) -> vec4f {
    let bytes = header.yzw >> vec3u(run % 4u * 8u);
    let early = bytes.xy & vec2u(63u);
    let late = (vec2u(bytes.z, bytes.z >> 4u) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
    let scale = unpack2x16float(header.x) * vec2f(vec2i(select(late, early, run < 4u)));
    return whole_run(scale.x, -scale.y);
}
