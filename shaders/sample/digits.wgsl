// Top-k's floor is the highest rank at or above which there are k tokens, and top-p's the highest with that share of
// the mass. Each is found in three stages, a digit of 11 bits at a time: 0 to 2 are top-k's and 3 to 5 top-p's.

const BINS = 2048u;
const BANDS = 64u;
const BAND_BINS = BINS / BANDS;

// A slice's tally for one stage, in quads: the search so far, the sum of each band of bins, and the bins.
const TALLY_BANDS = 1u;
const TALLY_BINS = TALLY_BANDS + BANDS / 4u;
const TALLY_QUADS = TALLY_BINS + BINS / 4u;

struct Search {
    floor: u32,    // of the filters that are done
    prefix: u32,   // the digits that are known of the next floor
    missing: u32,  // the weight still to be found among the ranks with those digits
}

// The last digit shares a bit with the one before, which does no harm.
fn digit_shift(stage: u32) -> u32 {
    return vec3u(21u, 10u, 0u)[stage % 3u];
}

fn prefix_mask(stage: u32) -> u32 {
    return vec3u(0u, 0xffe00000u, 0xfffffc00u)[stage % 3u];
}
