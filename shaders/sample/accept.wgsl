{{- use("lib/places.wgsl") -}}
// Makes `winner` the latest token of a row's sequence. Logits that are not numbers may leave no winner.
fn accept(row: u32, winner: u32) {
    let slot = place_of(row).slot;
    let token = min(winner, params.vocabulary - 1u);
    let word = slot * ((params.vocabulary + 31u) / 32u) + token / 32u;
    tokens_store(slot, token);
    seen_store(word, seen_load(word) | (1u << (token % 32u)));
}
