// The matrix product on a GPU's matrix units. For every SPAN runs of columns, a workgroup decodes a tile of the weights to
// f16 in workgroup memory, and copies there a tile of the activations that to_halves.wgsl has rounded. Each subgroup
// multiplies its share of the two, in fragments of the hardware's size, and keeps the sums in f32.
{% include "lib/matrix_units.wgsl" %}
{%- set subgroup_count = size // units.lanes %}
{%- set down = [[tokens, 32] | min // units.m, subgroup_count] | min %}
{%- set across = subgroup_count // down %}
{%- set token_fragments = range(tokens // (down * units.m)) %}
{%- set row_fragments = range(128 // (across * units.n)) %}
{%- set sharers = [1, size // (128 * span)] | max %}{# invocations that decode parts of one run #}

const WORKGROUP_SIZE = {{ size }}u;
const TOKENS = {{ tokens }}u;
const ROWS = 128u;  // in an FFN, the gate's and then the up projection's
const GROUP_ROWS = {{ rows }}u;
const SPAN = {{ span }}u;
const DOWN = {{ down }}u;  // the subgroups form a grid, with the tokens running down and the rows across
const ACROSS = {{ across }}u;
const STRIP = DOWN * M;  // tokens, of which each subgroup has one fragment
// Sizes in workgroup memory count octets of f16. A spare one at the end of each line spreads the lines over the banks.
const OCTETS = 4u * SPAN;
const PITCH = OCTETS + 1u;
const WEIGHT_PITCH = {{ "ROWS / 8u + 1u" if transposed else "PITCH" }};
const WEIGHT_START = TOKENS * PITCH;
const SUM_PITCH = ROWS / 4u + 1u;

// The two tiles, and at the end the sums of one strip.
var<workgroup> stage: array<vec4u, max(WEIGHT_START + ROWS * PITCH, STRIP * SUM_PITCH)>;

fn staged_sum(token: u32, row: u32) -> f32 {
    return bitcast<f32>(stage[token * SUM_PITCH + row / 4u][row % 4u]);
}

fn store_strip(tile: Tile, first_token: u32, local: u32) {
    let row = local % GROUP_ROWS;
    for (var first = 0u; first < STRIP; first += WORKGROUP_SIZE / GROUP_ROWS) {
        let token = first + local / GROUP_ROWS;
        if first_token + token < tile.end_token {
            let sums = vec2f(staged_sum(token, row), staged_sum(token, (row + GROUP_ROWS) % ROWS));
            store(tile, first_token + token, tile.row + row, sums);
        }
    }
}

{# `index` counts the tile's runs, and a run that is past the end meets activations of zero. #}
{% macro decode(weights, index) -%}
    {%- if transposed %}
            let line = {{ index }} / (ROWS / 32u);
            let place = {{ index }} % (ROWS / 32u);
            let row = stored_row(first_run * 32u + line);
            let run = min(tile.row / 32u + place, (tile.end_row - 1u) / 32u);
    {%- else %}
            let line = {{ index }} / SPAN;
            let place = {{ index }} % SPAN;
            let row = min(tile.row + line % GROUP_ROWS, tile.end_row - 1u);
            let run = min(first_run + place, (params.columns - 1u) / 32u);
    {%- endif %}
    {%- for w in weights %}
            if {{ "line / GROUP_ROWS == %du" % loop.index0 if gated else "true" }} {
                let packed = {{ w }}_load(row, run);
                let scales = {{ w }}_scales(packed);
        {%- for o in range(4 // sharers) %}
                let octet{{ o }} = local % {{ sharers }}u * {{ 4 // sharers }}u + {{ o }}u;
                stage[WEIGHT_START + line * WEIGHT_PITCH + 4u * place + octet{{ o }}] = pack_halves(
                    {{ w }}_values(packed, scales, 2u * octet{{ o }}),
                    {{ w }}_values(packed, scales, 2u * octet{{ o }} + 1u),
                );
        {%- endfor %}
            }
    {%- endfor %}
{%- endmacro %}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
    let own_token = subgroup / ACROSS % DOWN * M;
    let own_row = subgroup % ACROSS * (ROWS / ACROSS);
    {%- for i in token_fragments %}{% for j in row_fragments %}
    var sums{{ i }}_{{ j }} = Sums();
    {%- endfor %}{% endfor %}

    let input_pitch = (params.columns + 63u) / 64u * 8u;
    let spans = split_share(tile, (params.columns + 32u * SPAN - 1u) / (32u * SPAN));
    for (var first_run = spans.x * SPAN; first_run < spans.y * SPAN; first_run += SPAN) {
    {%- set copies = range(0, tokens * 4 * span, size) %}
    {%- for first in copies %}
        let token{{ first }} = ({{ first }}u + local) / OCTETS % TOKENS;
        let copy{{ first }} = input_quad(min(tile.token + token{{ first }}, tile.end_token - 1u) * input_pitch + 4u * first_run + local % OCTETS);
    {%- endfor %}
    {%- for first in range(0, 128 * span, size) %}
        {
            {{- decode(weights, "(%du + local / %du)" % (first, sharers)) }}
        }
    {%- endfor %}
    {%- for first in copies %}
        stage[token{{ first }} * PITCH + local % OCTETS] = copy{{ first }};
    {%- endfor %}
        workgroupBarrier();

    {%- for k in range(0, 32 * span, units.k) %}
        {
        {%- for i in token_fragments %}
            let x{{ i }} = subgroupMatrixLoad<Left, row_major>(&stage, ({{ i }}u * STRIP + own_token) * PITCH + {{ k // 8 }}u, PITCH);
        {%- endfor %}
        {%- for j in row_fragments %}
            {%- if transposed %}
            let w{{ j }} = subgroupMatrixLoad<Right, row_major>(&stage, WEIGHT_START + {{ k }}u * WEIGHT_PITCH + (own_row + {{ j }}u * N) / 8u, WEIGHT_PITCH);
            {%- else %}
            let w{{ j }} = subgroupMatrixLoad<Right, col_major>(&stage, WEIGHT_START + (own_row + {{ j }}u * N) * PITCH + {{ k // 8 }}u, PITCH);
            {%- endif %}
            {%- for i in token_fragments %}
            sums{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(x{{ i }}, w{{ j }}, sums{{ i }}_{{ j }});
            {%- endfor %}
        {%- endfor %}
        }
    {%- endfor %}
        workgroupBarrier();
    }

    // A shader cannot read a fragment's values, so they pass through workgroup memory, a strip at a time.
    for (var first_token = tile.token; first_token < min(tile.token + TOKENS, tile.end_token); first_token += STRIP) {
    {%- for j in row_fragments %}
        subgroupMatrixStore<row_major>(&stage, own_token * SUM_PITCH + (own_row + {{ j }}u * N) / 4u, sums0_{{ j }}, SUM_PITCH);
        {%- for i in token_fragments[1:] %}
        sums{{ i - 1 }}_{{ j }} = sums{{ i }}_{{ j }};
        {%- endfor %}
    {%- endfor %}
        workgroupBarrier();
        store_strip(tile, first_token, local);
        workgroupBarrier();
    }
}
{% endfor %}
var<private> subgroup: u32;
{% include "matmul/splits.wgsl" %}
{% include "matmul/entry.wgsl" %}
