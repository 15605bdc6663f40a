// A convolution with few features or few pixels. An invocation has two pixels of all the workgroup's features, so it
// reads its windows straight into registers. What the workgroup shares is each run of 64 taps: their places and filters.
// Its invocations form teams, which all have the same pixels and take turns at the taps.
{% set quads = range(features // 4) %}
const SIZE = 64u;
const FEATURES = {{ features }}u;

var<workgroup> biases: array<f32, FEATURES>;
var<workgroup> taps: array<Place, SIZE>;
// Four features at a time: first the filters of each tap, and at the end the sums of each invocation.
var<workgroup> tile: array<array<vec4f, SIZE>, {{ quads | length }}>;

fn load_run(part: Part, run: u32, local: u32) {
    let tap = tap_at(run * SIZE + local);
{%- for f in range(features) %}
    let weight{{ f }} = filter_value(filter_at(part.group, min(part.feature + {{ f }}u, params.feature - 1u)), tap);
{%- endfor %}
    taps[local] = tap;
{%- for q in quads %}
    tile[{{ q }}][local] = vec4f({% for f in range(4) %}weight{{ 4 * q + f }}, {% endfor %});
{%- endfor %}
}

// The teams take turns at the features too, and add up one pixel's sums from the tile.
fn store_sums(part: Part, pixel: Place, local: u32) {
    let lanes = 1u << params.team_bits;
    let count = min(FEATURES, params.feature - part.feature);
    for (var quad = local >> params.team_bits; 4u * quad < count; quad += SIZE >> params.team_bits) {
        var sums = vec4f({% for f in range(4) %}biases[4u * quad + {{ f }}u], {% endfor %});
        for (var other = local & (lanes - 1u); other < SIZE; other += lanes) {
            sums += tile[quad][other];
        }
        let first = output_at(part.feature + 4u * quad, pixel, part.split);
    {%- for f in range(4) %}
        if 4u * quad + {{ f }}u < count {
            output_store(first + {{ f }}u * params.output_feature, sums[{{ f }}]);
        }
    {%- endfor %}
    }
}

fn convolve(part: Part, local: u32) {
    let lanes = 1u << params.team_bits;
    let teams = SIZE >> params.team_bits;
    let team = local >> params.team_bits;
{%- for p in range(2) %}
    let index{{ p }} = part.pixel + (local & (lanes - 1u)) + {{ p }}u * lanes;
    let pixel{{ p }} = pixel_at(part.group, index{{ p }});
    {%- for q in quads %}
    var sums{{ p }}_{{ q }} = vec4f(0.0);
    {%- endfor %}
{%- endfor %}

    // Loaded as each result is stored, the biases would be waited for one by one.
    if local < FEATURES {
        biases[local] = with_bias(part.group, min(part.feature + local, params.feature - 1u), part.split, 0.0);
    }
    let runs = share_of(part.split, (params.columns + SIZE - 1u) / SIZE);
    for (var run = runs.x; run < runs.y; run++) {
        load_run(part, run, local);
        workgroupBarrier();

        // Four taps at a time, so that their loads are in flight together.
        for (var first = 0u; first < min(SIZE, params.columns - run * SIZE); first += 4u * teams) {
{%- for t in range(4) %}
            let at{{ t }} = first + team + {{ t }}u * teams;
            let tap{{ t }} = taps[at{{ t }}];
            let values{{ t }} = vec2f(window_value(pixel0, tap{{ t }}), window_value(pixel1, tap{{ t }}));
{%- endfor %}
{%- for t in range(4) %}
    {%- for q in quads %}
            let weights{{ t }}_{{ q }} = tile[{{ q }}][at{{ t }}];
            sums0_{{ q }} = fma(weights{{ t }}_{{ q }}, values{{ t }}.xxxx, sums0_{{ q }});
            sums1_{{ q }} = fma(weights{{ t }}_{{ q }}, values{{ t }}.yyyy, sums1_{{ q }});
    {%- endfor %}
{%- endfor %}
        }
        workgroupBarrier();
    }
{% for p in range(2) %}
    {%- for q in quads %}
    tile[{{ q }}][local] = sums{{ p }}_{{ q }};
    {%- endfor %}
    workgroupBarrier();
    if index{{ p }} < params.pixels {
        store_sums(part, pixel{{ p }}, local);
    }
    workgroupBarrier();
{%- endfor %}
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let part = part_at(group_index(workgroup), FEATURES, 2u << params.team_bits);
    if part.group < params.group {
        convolve(part, local);
    }
}

{% include "convolution/windows.wgsl" %}
