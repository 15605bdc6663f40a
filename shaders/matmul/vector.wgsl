// The matrix product for GPUs at small batches, where reading the weights is most of the cost.
// A team of LANES neighbouring invocations shares {{ rows }} rows of each weight. Lane i takes runs i, i + LANES and so
// on, so the team's 16-byte loads are contiguous. The lanes' activations are then 128 bytes apart, which a cache serves
// slowly, so the workgroup first copies those of SPAN runs to workgroup memory, in order and with the norm applied.
{% import "matmul/registers.wgsl" as registers with context %}
{% set sums_squares = norm_weight and not inv_rms %}

override WORKGROUP_SIZE: u32 = 128u;
override LANES: u32 = 32u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE / LANES * {{ rows }}u;
const SPAN = {{ span }}u;
{{ registers.prelude() }}

// The activations, and after the last of them the sums that invocations exchange.
var<workgroup> stage: array<vec4f, {{ [8 * span * tokens, 3 * size] | max }}>;

// A run's quads are permuted, so that eight neighbouring lanes read from different banks.
fn staged_at(token: u32, run: u32, quad: u32) -> u32 {
    return token * SPAN * 8u + (run * 8u + (quad ^ (run % 8u)));
}

struct Sums {
    first: vec4f,
    second: vec4f,
    squares: f32,
}

// The team's total: by shuffles as far as a subgroup reaches, then through workgroup memory.
// The squares were summed by the whole workgroup.
fn team_total(own: Sums, local: u32, subgroup_size: u32) -> Sums {
    var sums = own;
{%- if sums_squares %}
    workgroupBarrier();
    stage[local] = vec4f(own.squares);
    workgroupBarrier();
    sums.squares = 0.0;
    for (var i = 0u; i < WORKGROUP_SIZE; i += LANES) {
        sums.squares += stage[i + local % LANES].x;
    }
{%- endif %}
    let reach = min(LANES, subgroup_size);
{%- if subgroups %}
    for (var step = 1u; step < reach; step *= 2u) {
    {%- for part in ["first", "second"][:1 + gated] %}{% for r in "xyzw"[:rows] %}
        sums.{{ part }}.{{ r }} += subgroupShuffleXor(sums.{{ part }}.{{ r }}, step);
    {%- endfor %}{% endfor %}
    {%- if sums_squares %}
        sums.squares += subgroupShuffleXor(sums.squares, step);
    {%- endif %}
    }
{%- endif %}
    if reach < LANES {
        workgroupBarrier();
        stage[3u * local] = sums.first;
        stage[3u * local + 1u] = sums.second;
        stage[3u * local + 2u] = vec4f(sums.squares);
        workgroupBarrier();
        for (var i = reach; i < LANES && local % LANES < {{ rows }}u; i += reach) {
            let at = 3u * (local ^ i);
            sums = Sums(sums.first + stage[at], sums.second + stage[at + 1u], sums.squares + stage[at + 2u].x);
        }
    }
    return sums;
}

{# Copy `count` runs from `first_run`. Several loads are in flight before the first store waits for one. #}
{% macro stage_activations() -%}
{%- set copies = [1, [4 // tokens, 8 * span // size] | min] | max %}
        for (var first = 0u; first < 8u * count; first += {{ copies }}u * WORKGROUP_SIZE) {
{%- for c in range(copies) %}
            let i{{ c }} = first + {{ c }}u * WORKGROUP_SIZE + local;
            let quad{{ c }} = 8u * first_run + min(i{{ c }}, 8u * count - 1u);
            let norm{{ c }} = norm_at(quad{{ c }});
    {%- for t in range(tokens) %}
            let x{{ c }}_{{ t }} = input_at(token{{ t }}, quad{{ c }});
    {%- endfor %}
{%- endfor %}
{%- for c in range(copies) %}
            if i{{ c }} < 8u * count {
    {%- for t in range(tokens) %}
                stage[staged_at({{ t }}u, i{{ c }} / 8u, i{{ c }} % 8u)] = x{{ c }}_{{ t }} * norm{{ c }};
                squares{{ t }} += dot(x{{ c }}_{{ t }}, x{{ c }}_{{ t }});
    {%- endfor %}
            }
{%- endfor %}
        }
{%- endmacro %}

{# For one token, a scale is applied to the sum of the weights that share it, and not to each. #}
{% macro multiply_one(weights) -%}
{%- set quads = ([bindings[weights[0]].scale_size, bindings[weights[-1]].scale_size] | min) // 4 %}
{%- for part in range(8 // quads) %}
            {
    {%- for w in weights %}{% for r in range(rows) %}
                var {{ w }}_dot{{ r }} = 0.0;
    {%- endfor %}{% endfor %}
    {%- for q in range(quads) %}
                let x{{ q }} = stage[staged_at(0u, run, {{ part * quads + q }}u)];
        {%- for w in weights %}{% for r in range(rows) %}
                {{ w }}_dot{{ r }} = add_dot({{ w }}_dot{{ r }}, {{ w }}_quants({{ w }}_run{{ r }}, {{ part * quads + q }}u), x{{ q }});
        {%- endfor %}{% endfor %}
    {%- endfor %}
                let x_sum = dot(x{{ range(quads) | join(" + x") }}, vec4f(1.0));
    {%- for w in weights %}{% for r in range(rows) %}
                {{ w }}_sum{{ r }}_0 = fma({{ w }}_scales{{ r }}[{{ part }}], {{ w }}_dot{{ r }}, fma({{ w }}_scales{{ r }}[{{ part + 2 }}], x_sum, {{ w }}_sum{{ r }}_0));
    {%- endfor %}{% endfor %}
            }
{%- endfor %}
{%- endmacro %}

{# For several, each weight is decoded once. Eight tokens take a run in halves, or their loads would fill the registers. #}
{% macro multiply_many(weights) -%}
{%- set quads = 4 if tokens == 8 else 8 %}
            for (var first = 0u; first < 8u; first += {{ quads }}u) {
{%- for q in range(quads) %}
                {
    {%- for w in weights %}{% for r in range(rows) %}
                    let {{ w }}_values{{ r }} = {{ w }}_values({{ w }}_run{{ r }}, {{ w }}_scales{{ r }}, {{ "first + " if quads < 8 }}{{ q }}u);
    {%- endfor %}{% endfor %}
    {%- for t in range(tokens) %}
                    let x{{ t }} = stage[staged_at({{ t }}u, run, first + {{ q }}u)];
        {%- for w in weights %}{% for r in range(rows) %}
                    {{ w }}_sum{{ r }}_{{ t }} = add_dot({{ w }}_sum{{ r }}_{{ t }}, {{ w }}_values{{ r }}, x{{ t }});
        {%- endfor %}{% endfor %}
    {%- endfor %}
                }
{%- endfor %}
            }
{%- endmacro %}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
    let lane = local % LANES;
    let first_row = tile.row + local / LANES * {{ rows }}u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += SPAN) {
        let count = min(SPAN, runs - first_run);
        workgroupBarrier();
        {{- stage_activations() }}
        workgroupBarrier();
        for (var run = lane; run < count; run += LANES) {
    {%- for w in weights %}{% for r in range(rows) %}
            let {{ w }}_run{{ r }} = {{ w }}_load(row{{ r }}, first_run + run);
            let {{ w }}_scales{{ r }} = {{ w }}_scales({{ w }}_run{{ r }});
    {%- endfor %}{% endfor %}
            {{- multiply_one(weights) if tokens == 1 else multiply_many(weights) }}
        }
    }

    for (var token = tile.token; token < min(tile.token + TOKENS, tile.end_token); token++) {
        let total = team_total(Sums(
        {%- for w in (weights[0], weights[-1]) %}
            vec4f({% for r in range(4) %}{{ w ~ "_sum" ~ r ~ "_0" if r < rows else "0.0" }}, {% endfor %}),
        {%- endfor %}
            squares0,
        ), local, tile.subgroup_size);
        if lane < {{ rows }}u && first_row + lane < tile.end_row {
            finish(token, tile.column + first_row + lane, vec2f(total.first[lane], total.second[lane]), total.squares);
        }
        {{- registers.next_token(weights) }}
    }
}
{% endfor %}
{% include "matmul/input.wgsl" %}
{% include "matmul/epilogue.wgsl" %}
{% include "matmul/entry.wgsl" %}
