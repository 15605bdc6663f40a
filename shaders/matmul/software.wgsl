// The matrix product for software adapters. An invocation owns whole rows, so nothing is reduced.
// A CPU runs neighbouring invocations as the lanes of one vector register, and each load is a slow gather. So the lanes
// share the activations, by shuffles where there are subgroups, and gather only packed weights.
{% import "matmul/registers.wgsl" as registers with context %}

override WORKGROUP_SIZE: u32 = 8u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE * {{ rows }}u;
{{ registers.prelude() }}

{% for w in products | sum(start=()) if bindings[w].kind == "packed" %}
// A CPU does not prefetch for gathers. So the workgroup first reads one word of every 64 bytes of its rows, in order and
// with nothing waiting on the loads, as far as the cache is likely to hold them.
fn prefetch_{{ w }}(tile: Tile, local: u32) -> u32 {
    let first = params.{{ w }}_start + tile.row * params.{{ w }}_stride;
    let count = min(min(GROUP_ROWS, tile.end_row - tile.row) * params.{{ w }}_stride, 16384u);
    var words = 0u;
    for (var at = first; at < first + count; at += 16u * WORKGROUP_SIZE) {
        words ^= {% for i in range(4) %}{{ w }}[at + 4u * (local + {{ i }}u * WORKGROUP_SIZE)].x{{ ";" if loop.last else " ^ " }}{% endfor %}
    }
    return words;
}
{% endfor %}

{% macro load_blocks(weights, run) -%}
{%- for w in weights %}{% for r in range(rows) %}
        let {{ w }}_block{{ r }} = {{ w }}_block(row{{ r }}, {{ run }});
{%- endfor %}{% endfor %}
{%- endmacro %}

{# Quad `quad` of the run for token `t`, times the norm's weight. #}
{% macro load_input(name, t, quad) %}
        let raw_{{ name }} = input_at(token{{ t }}, run * 8u + {{ quad }});
        let {{ name }} = raw_{{ name }} * norm_at(run * 8u + {{ quad }});
    {%- if norm_weight and not inv_rms %}
        squares{{ t }} += dot(raw_{{ name }}, raw_{{ name }});
    {%- endif %}
{%- endmacro %}

{# With `rolled`, the quads are a loop. With `shuffled`, eight neighbouring invocations are on the same run: each loads one
   quad of the activations and passes it to the others, so `squares` is an eighth of the sum. #}
{% macro multiply(weights, rolled=false, shuffled=false) -%}
{%- for t in range(tokens) if shuffled %}
    {{- load_input("own" ~ t, t, "local % 8u") }}
{%- endfor %}
{%- if tokens == 1 %}
    {#- Scales are applied to the sums, twice a run, and not to each weight. #}
    {%- for q in range(8) %}
        {%- if shuffled %}
        let x{{ q }} = subgroupShuffle(own0, {{ q }}u);
        {%- else %}
        {{- load_input("x" ~ q, 0, q ~ "u") }}
        {%- endif %}
    {%- endfor %}
        let x_sums = vec2f(dot(x0 + x1 + x2 + x3, vec4f(1.0)), dot(x4 + x5 + x6 + x7, vec4f(1.0)));
    {%- for w in weights %}{% for r in range(rows) %}
        {
            let packed = {{ w }}_run(row{{ r }}, run, {{ w }}_block{{ r }});
            var halves = vec2f();
        {%- for q in range(8) %}
            let quants{{ q }} = {{ w }}_quants(packed, {{ q }}u);
            halves.{{ "xy"[q // 4] }} = add_dot(halves.{{ "xy"[q // 4] }}, quants{{ q }}, x{{ q }});
        {%- endfor %}
            {{ w }}_sum{{ r }}_0 += dot({{ w }}_scales(packed), vec4f(halves, x_sums));
        }
    {%- endfor %}{% endfor %}
{%- else %}
    {#- Each weight is decoded once, for all the tokens. #}
    {%- for w in weights %}{% for r in range(rows) %}
        let {{ w }}_run{{ r }} = {{ w }}_run(row{{ r }}, run, {{ w }}_block{{ r }});
        let {{ w }}_scales{{ r }} = {{ w }}_scales({{ w }}_run{{ r }});
    {%- endfor %}{% endfor %}
    {%- for q in range(1 if rolled else 8) %}
        {{ "for (var quad = 0u; quad < 8u; quad++) {" if rolled else "{ let quad = " ~ q ~ "u;" }}
        {%- for w in weights %}{% for r in range(rows) %}
            let {{ w }}_values{{ r }} = {{ w }}_values({{ w }}_run{{ r }}, {{ w }}_scales{{ r }}, quad);
        {%- endfor %}{% endfor %}
        {%- for t in range(tokens) %}
            {%- if shuffled %}
            let x{{ t }} = subgroupShuffle(own{{ t }}, quad);
            {%- else %}
            {{- load_input("x" ~ t, t, "quad") | indent(4) }}
            {%- endif %}
            {%- for w in weights %}{% for r in range(rows) %}
            {{ w }}_sum{{ r }}_{{ t }} = add_dot({{ w }}_sum{{ r }}_{{ t }}, {{ w }}_values{{ r }}, x{{ t }});
            {%- endfor %}{% endfor %}
        {%- endfor %}
        }
    {%- endfor %}
{%- endif %}
{%- endmacro %}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
{%- for w in weights if bindings[w].kind == "packed" %}
    if prefetch_{{ w }}(tile, local) == 1u && params.tokens == 0u {
        output_store(0u, 0.0);  // never reached, but the compiler must now keep the loads
    }
{%- endfor %}
    let first_row = tile.row + local * {{ rows }}u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += 8u) {
        {{- load_blocks(weights, "first_run") }}
        for (var run = first_run; run < min(first_run + 8u, runs); run++) {
            {#- A loop body must fit the CPU's cache of decoded instructions, or it runs at half the speed. #}
            {{- multiply(weights, rolled=tokens >= 8, shuffled=subgroups) | indent(4) }}
        }
    }

    for (var token = tile.token; token < min(tile.token + TOKENS, tile.end_token); token++) {
    {%- for step in (1, 2, 4) if subgroups and norm_weight and not inv_rms %}
        squares0 += subgroupShuffleXor(squares0, {{ step }}u);
    {%- endfor %}
    {%- for r in range(rows) %}
        if first_row + {{ r }}u < tile.end_row {
            finish(token, tile.column + row{{ r }}, vec2f({{ weights[0] }}_sum{{ r }}_0, {{ weights[-1] }}_sum{{ r }}_0), squares0);
        }
    {%- endfor %}
        {{- registers.next_token(weights) }}
    }
}
{% endfor %}
{% include "matmul/input.wgsl" %}
{% include "matmul/epilogue.wgsl" %}
{% include "matmul/entry.wgsl" %}
