// Finds a digit from the `earlier` tallies of a row's slices: first its band, then its bin, so that few are read.
// Every workgroup does this for itself, which costs less than a dispatch in between.
{{- use("sample/slice.wgsl", "sample/digits.wgsl") }}

// The weight at or above each of up to BANDS bins, then zeros.
var<workgroup> reaching: array<atomic<u32>, 2u * BANDS>;
var<workgroup> chosen: atomic<u32>;

// Fills `reaching` from the same quads of each slice's tally.
fn merge(slice: Slice, local: u32, first_quad: u32, quads: u32) {
    workgroupBarrier();
    if local < 2u * BANDS {
        atomicStore(&reaching[local], 0u);
    }
    if local == 0u {
        atomicStore(&chosen, 0u);
    }
    workgroupBarrier();

    let quad = local % quads;
    let start = slice.row * params.slices * TALLY_QUADS + first_quad + quad;
    let teams = SIZE / quads;
    var sum = vec4u(0u);
    for (var first = 0u; first < params.slices; first += 4u * teams) {
        let wanted = first + local / quads + vec4u(0u, 1u, 2u, 3u) * teams;
        let at = min(wanted, vec4u(params.slices - 1u));
{%- for i in "xyzw" %}
        sum += earlier_quad(start + at.{{ i }} * TALLY_QUADS) * u32(wanted.{{ i }} == at.{{ i }});
{%- endfor %}
    }
{%- for i in "xyzw" %}
    atomicAdd(&reaching[4u * quad + {{ loop.index0 }}u], sum.{{ i }});
{%- endfor %}

    for (var step = 1u; step < BANDS; step *= 2u) {
        workgroupBarrier();
        let above = atomicLoad(&reaching[local % BANDS + step]);
        workgroupBarrier();
        if local < BANDS {
            atomicAdd(&reaching[local], above);
        }
    }
    workgroupBarrier();
}

// The highest bin that reaches `missing`, or else bin 0, and what the bins above it leave missing: at least 1.
fn choose(local: u32, missing: u32) -> vec2u {
    if local < BANDS && atomicLoad(&reaching[local % BANDS]) >= missing {
        atomicMax(&chosen, local);
    }
    workgroupBarrier();
    let bin = atomicLoad(&chosen);
    return vec2u(bin, missing - atomicLoad(&reaching[bin + 1u]));
}

// A row without this stage's filter has empty tallies, so its digits are 0 and its floor stays.
fn advance_search(row: Row, slice: Slice, local: u32) -> Search {
    let stage = params.earlier_stage;
    let before = earlier_quad(slice.index * TALLY_QUADS);
    merge(slice, local, TALLY_BANDS, BANDS / 4u);
    var missing = before.z;
    if stage == 0u {
        missing = row.top_k;
    } else if stage == 3u {
        missing = u32(row.top_p * f32(atomicLoad(&reaching[0])));
    }
    let band = choose(local, max(missing, 1u));
    merge(slice, local, TALLY_BINS + band.x * BAND_BINS / 4u, BAND_BINS / 4u);
    let bin = choose(local, band.y);
    let prefix = before.y | ((band.x * BAND_BINS + bin.x) << digit_shift(stage));
    if stage % 3u == 2u {
        return Search(max(before.x, prefix), 0u, 0u);
    }
    return Search(before.x, prefix, bin.y);
}
