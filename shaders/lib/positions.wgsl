// Where each token of a step belongs. The tokens of one sequence are consecutive, and so are their positions.
const BLOCK = 16u;

struct TokenInfo {
    position: u32,
    table: u32,       // where its sequence's block table starts
    long_rope: bool,  // the sequence has outgrown the short factors of a LongRoPE
    exists: bool,     // one that only pads the batch must leave the cache alone
}

fn token_info(token: u32) -> TokenInfo {
    let info = positions_quad(token);
    return TokenInfo(info.x, info.y, info.z != 0u, info.w != 0u);
}
