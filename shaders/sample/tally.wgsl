// One stage of the search for a floor: a slice's histogram of one digit. A token weighs 1 or, with `peaks`, its mass.
{{- use("sample/slice.wgsl", "sample/digits.wgsl") }}
{%- if earlier %}{{ use("sample/search.wgsl") }}{% endif %}
{%- if peaks %}{{ use("lib/reduce.wgsl") }}

const WORKGROUP_SIZE = SIZE;
const LANES = SIZE;
{%- endif %}

const LANE_BINS = BINS / SIZE;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> bands: array<atomic<u32>, BANDS>;

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let slice = slice_of(workgroup);
    let row = row_of(slice.row);
    for (var first = 0u; first < BINS; first += SIZE) {
        atomicStore(&bins[first + local], 0u);
    }
    if local < BANDS {
        atomicStore(&bands[local], 0u);
    }
{%- if peaks %}
    let needed = row.top_p < 1.0;
    let peak = peaks_quad(slice.row * params.slices + min(local, params.slices - 1u));
    let largest = value_of(best_of(peak.xy, local).x);
    let mass = select(0.0, bitcast<f32>(peak.z) * exp(exponent(row, peak.x, largest)), local < params.slices);
    let scale = 0x1p31f / team_sum(vec4f(mass), local).x;
{%- else %}
    let needed = row.top_k > 0u;
{%- endif %}
    let search = {{ "advance_search(row, slice, local)" if earlier else "Search(0u, 0u, 0u)" }};
    workgroupBarrier();

    let shift = digit_shift(params.stage);
    let mask = prefix_mask(params.stage);
    let end = select(slice.begin, slice.end, needed && row.temperature > 0.0);
    for (var first = slice.begin; first < end; first += CHUNK) {
        let chunk = chunk_of(row, slice, first + local);
{%- for i in "xyzw" %}
        if chunk.inside.{{ i }} && chunk.ranks.{{ i }} >= search.floor && (chunk.ranks.{{ i }} & mask) == search.prefix {
            let rank = chunk.ranks.{{ i }};
            atomicAdd(&bins[(rank >> shift) % BINS], {{ "fixed_mass(row, rank, largest, scale)" if peaks else "1u" }});
        }
{%- endfor %}
    }
    workgroupBarrier();

    let start = slice.index * TALLY_QUADS;
    var sum = 0u;
    for (var first = 0u; first < LANE_BINS; first += 4u) {
        let bin = local * LANE_BINS + first;
        let quad = vec4u({% for i in range(4) %}atomicLoad(&bins[bin + {{ i }}u]), {% endfor %});
        tallies_store_quad(start + TALLY_BINS + bin / 4u, quad);
        sum += quad.x + quad.y + quad.z + quad.w;
    }
    atomicAdd(&bands[local * LANE_BINS / BAND_BINS], sum);
    workgroupBarrier();
    if local < BANDS / 4u {
        let quad = vec4u({% for i in range(4) %}atomicLoad(&bands[4u * local + {{ i }}u]), {% endfor %});
        tallies_store_quad(start + TALLY_BANDS + local, quad);
    }
    if local == 0u {
        tallies_store_quad(start, vec4u(search.floor, search.prefix, search.missing, 0u));
    }
}
