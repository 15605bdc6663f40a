// Where each token of a step belongs. The tokens of one sequence are consecutive, and so are their positions.
struct TokenInfo {
    position: u32,
    slot: u32,         // the sequence's part of the cache
    long_rope: bool,   // the sequence has outgrown the short factors of a LongRoPE
}

fn token_info(token: u32) -> TokenInfo {
    let info = positions_quad(token);
    return TokenInfo(info.x, info.y, info.z != 0u);
}
