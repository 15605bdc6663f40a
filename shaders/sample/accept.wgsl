{{- use("lib/positions.wgsl") -}}
// Makes `token` the latest of a row's sequence. It is that of NO_CANDIDATE where the logits give no distribution.
fn accept(row: u32, token: u32) {
    let slot = token_info(row).slot;
    let word = slot * ((params.vocabulary + 31u) / 32u) + token / 32u;
    tokens_store(slot, token);
    if token < params.vocabulary {
        seen_store(word, seen_load(word) | (1u << (token % 32u)));
    }
}
