// The first pass over a sliced row. A slice's peak is its best candidate and, with `weigh`, its mass relative to that.
{{- use("sample/slice.wgsl") }}
{%- if weigh %}{{ use("lib/reduce.wgsl") }}

const WORKGROUP_SIZE = SIZE;
const LANES = SIZE;
{%- endif %}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let slice = slice_of(workgroup);
    let row = row_of(slice.row);
    var own = NO_CANDIDATE;
    for (var first = slice.begin; first < slice.end; first += CHUNK) {
        let chunk = chunk_of(row, slice, first + local);
{%- for i in "xyzw" %}
        own = better(own, vec2u(chunk.ranks.{{ i }}, chunk.tokens.{{ i }}));
{%- endfor %}
    }
    let best = best_of(own, local);

    var mass = 0.0;
{%- if weigh %}
    let largest = bounded_value(best.x);  // every token of a slice may be banned
    let end = select(slice.begin, slice.end, row.temperature > 0.0 && row.top_p < 1.0);
    for (var first = slice.begin; first < end; first += CHUNK) {
        let chunk = chunk_of(row, slice, first + local);
{%- for i in "xyzw" %}
        mass += select(0.0, exp(exponent(row, chunk.ranks.{{ i }}, largest)), chunk.inside.{{ i }});
{%- endfor %}
    }
    mass = team_sum(vec4f(mass), local).x;
{%- endif %}
    if local == 0u {
        peaks_store_quad(slice.index, vec4u(best, bitcast<u32>(mass), 0u));
    }
}
