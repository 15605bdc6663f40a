// Where each token of a step belongs. The tokens of one sequence are consecutive, and so are their positions.
const BLOCK = 16u;

struct TokenInfo {
    position: u32,
    table: u32,       // where its sequence's block table starts
    long_rope: bool,  // the sequence has outgrown the short factors of a LongRoPE
    exists: bool,     // one that only pads the batch must leave the cache alone
    ahead: u32,       // the later tokens of its image
    lag: u32,         // how far RoPE's position is behind, since an image on a grid takes few positions
    row: u32,         // within its image
    column: u32,
}

fn token_info(token: u32) -> TokenInfo {
    let info = positions_quad(token);
    let ahead = (info.z >> 1u) & 0x3ffu;
    let row = (info.w >> 2u) & 0x7fffu;
    return TokenInfo(info.x, info.y, (info.z & 1u) != 0u, info.w != 0u, ahead, info.z >> 11u, row, info.w >> 17u);
}
