// The sixteen uneven levels of the IQ4 dtypes, for the quant in each byte of a word. An array would be read from
// memory, lane by lane, so this is a tree of bitwise selections that serves the four bytes at once.

fn iq4_choose(even: u32, odd: u32, quants: u32, bit: u32) -> u32 {
    let ones = (quants >> bit) & 0x01010101u;
    return even ^ ((even ^ odd) & ((ones << 8u) - ones));
}

fn iq4_of_four(levels: vec4i, quants: u32) -> u32 {
    let bytes = vec4u(levels + 128) * 0x01010101u;
    return iq4_choose(iq4_choose(bytes.x, bytes.y, quants, 0u), iq4_choose(bytes.z, bytes.w, quants, 0u), quants, 1u);
}

// Each byte is its level plus 128.
fn iq4_levels(quants: u32) -> u32 {
    let below = iq4_choose(iq4_of_four(vec4i(-127, -104, -83, -65), quants), iq4_of_four(vec4i(-49, -35, -22, -10), quants), quants, 2u);
    let above = iq4_choose(iq4_of_four(vec4i(1, 13, 25, 38), quants), iq4_of_four(vec4i(53, 69, 89, 113), quants), quants, 2u);
    return iq4_choose(below, above, quants, 3u);
}
