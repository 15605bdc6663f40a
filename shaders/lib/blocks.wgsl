// Products of blocks of 4 × 4 values, and tiles of such blocks in workgroup memory.

// sums + row · right, where `right` has a vector for each depth.
fn multiply_add(right: mat4x4f, row: vec4f, sums: vec4f) -> vec4f {
    return fma(right[3], row.wwww, fma(right[2], row.zzzz, fma(right[1], row.yyyy, fma(right[0], row.xxxx, sums))));
}

// A tile is `width` values wide and `quads` quads deep, and starts at `start` in workgroup memory.
struct Staging {
    start: u32,
    width: u32,
    quads: u32,
}

// Where one of the four vectors of a block is kept. Neighbours touch different banks, whether they differ in the block
// or in the quad of the depth.
fn staged_at(tile: Staging, quad: u32, block: u32, part: u32) -> u32 {
    let blocks = tile.width / 4u;
    let shift = quad * max(1u, 8u / tile.quads) % min(8u, blocks);
    return tile.start + quad * tile.width + part * blocks + (block ^ shift);
}

// The four values that one invocation copies: their place within the tile, and in workgroup memory.
struct Copy {
    side: u32,
    depth: u32,
    at: u32,
}

// Neighbouring indices are neighbours along the depth. Past the tile's end they start again.
fn copy_along_depth(tile: Staging, index: u32) -> Copy {
    let blocks = tile.width / 4u;
    let quad = index % tile.quads;
    let block = index / tile.quads % blocks;
    let part = index / tile.quads / blocks % 4u;
    return Copy(4u * block + part, 4u * quad, staged_at(tile, quad, block, part));
}

// Likewise, along the width.
fn copy_along_side(tile: Staging, index: u32) -> Copy {
    let blocks = tile.width / 4u;
    let block = index % blocks;
    let depth = index / blocks % (4u * tile.quads);
    return Copy(4u * block, depth, staged_at(tile, depth / 4u, block, depth % 4u));
}
