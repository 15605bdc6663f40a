// What the IQ1, IQ2 and IQ3 dtypes share. Each names a run's entries of its grid, with `DTYPE_entry`, and finds their
// words in `run.grid0` and, where an entry is only four weights, `run.grid1`. formats/grids.py packs those words.
{{- use("lib/signs.wgsl") }}

const GRID_ZERO = 64u;

// Of an entry of eight weights, each from 0 to 2.
fn grid_ranks(entries: vec4u, quad: u32) -> u32 {
    return (entries[quad / 2u] >> (quad % 2u * 4u)) & 0x03030303u;
}

// Bit i of `signs` is the sign of byte i.
fn grid_signed(magnitudes: u32, signs: u32) -> u32 {
    return signed_bytes(magnitudes, ((signs & 15u) * 0x00204081u) & 0x01010101u, GRID_ZERO);
}

// Seven signs are stored, and the eighth makes the number of negatives even.
fn signs_of_seven(seven: u32, quad: u32) -> u32 {
    return ((seven & 127u) | (countOneBits(seven & 127u) << 7u)) >> (quad % 2u * 4u);
}

// The magnitudes are 8, 25 and 43.
fn iq2_bytes(entries: vec4u, quad: u32, signs: u32) -> u32 {
    let ranks = grid_ranks(entries, quad);
    return grid_signed(0x08080808u + 17u * ranks + ((ranks >> 1u) & 0x01010101u), signs);
}

// −1, 0 or 1, moved up or down by an eighth. A byte is 9 more than that in eighths.
fn iq1_bytes(entries: vec4u, quad: u32, is_down: u32) -> u32 {
    return 8u * grid_ranks(entries, quad) + (1u - is_down) * 0x02020202u;
}

// A half of a run has the factor unit · (2 · scale + 1).
fn odd_scales(unit: f32, scales: vec2u, zero: u32) -> vec4f {
    return centered(unit * vec2f(2u * scales + 1u), f32(zero));
}
