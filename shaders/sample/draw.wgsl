// Each slice's winner: its best noisy candidate or, for a greedy row, the row's best.
{{- use("sample/slice.wgsl") }}
{%- if earlier %}{{ use("sample/search.wgsl") }}{% endif %}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let slice = slice_of(workgroup);
    let row = row_of(slice.row);
    let peak = peaks_quad(slice.row * params.slices + min(local, params.slices - 1u));
    let best = best_of(peak.xy, local);
    let largest = value_of(best.x);
    let floor = {{ "advance_search(row, slice, local).floor" if earlier else "0u" }};

    let draws = row.temperature > 0.0;
    let end = select(slice.begin, slice.end, draws);
    var own = select(best, NO_CANDIDATE, draws);
    for (var first = slice.begin; first < end; first += CHUNK) {
        let chunk = chunk_of(row, slice, first + local);
{%- for i in "xyzw" %}
        own = better(own, noisy_candidate(row, chunk.tokens.{{ i }}, chunk.ranks.{{ i }}, floor, largest));
{%- endfor %}
    }
    let winner = best_of(select(NO_CANDIDATE, own, is_finite(best.x)), local);
    if local == 0u {
        winners_store(2u * slice.index, winner.x);
        winners_store(2u * slice.index + 1u, winner.y);
    }
}
