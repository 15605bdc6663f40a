// Where each token of a step belongs. The tokens of one sequence are consecutive, and so are their positions.
struct Place {
    position: u32,
    slot: u32,         // the sequence's part of the cache
    long_rope: bool,   // the sequence has outgrown the short factors of a LongRoPE
}

fn place_of(token: u32) -> Place {
    let place = places_quad(token);
    return Place(place.x, place.y, place.z != 0u);
}
