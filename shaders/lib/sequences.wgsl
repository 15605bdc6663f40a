// A sequence's share of a step. One that only pads the batch has no tokens.
struct Sequence {
    first_token: u32,
    tokens: u32,
    state: u32,  // the index of its recurrent state
    first_position: u32,
}

fn sequence_of(index: u32) -> Sequence {
    let info = sequences_quad(index);
    return Sequence(info.x, info.y, info.z, info.w);
}
