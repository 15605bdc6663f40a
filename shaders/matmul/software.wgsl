// The matrix product for software adapters. An invocation owns whole rows, so nothing is reduced.
// A CPU runs neighbouring invocations as the lanes of one vector register, and each load is a slow gather. So the lanes
// share the activations, by shuffles where there are subgroups, and gather only packed weights.
{% import "matmul/registers.wgsl" as registers with context %}

override WORKGROUP_SIZE: u32 = 8u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE * {{ rows }}u;
const TOKENS = {{ tokens }}u;

{% for w in products | sum(start=()) if bindings[w].kind == "packed" %}
// A CPU does not prefetch for gathers. So the workgroup first reads one word of every 64 bytes of its rows, in order and
// with nothing waiting on the loads, as far as the cache is likely to hold them.
fn prefetch_{{ w }}(tile: Tile, local: u32) -> u32 {
    let first = params.{{ w }}_start + tile.row * params.{{ w }}_stride;
    let count = min(min(GROUP_ROWS, params.{{ w }}_rows - tile.row) * params.{{ w }}_stride, 16384u);
    var words = 0u;
    for (var at = first; at < first + count; at += 16u * WORKGROUP_SIZE) {
        words ^= {% for i in range(4) %}{{ w }}[at + 4u * (local + {{ i }}u * WORKGROUP_SIZE)].x{{ ";" if loop.last else " ^ " }}{% endfor %}
    }
    return words;
}
{% endfor %}

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile, local: u32) {
{%- for w in weights if bindings[w].kind == "packed" %}
    if prefetch_{{ w }}(tile, local) == 1u && params.tokens == 0u {
        output_store(0u, 0.0);  // never reached, but the compiler must now keep the loads
    }
{%- endfor %}
    let first_row = tile.row + local * {{ rows }}u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += 8u) {
        {{- registers.load_blocks(weights, "first_run") }}
        for (var run = first_run; run < min(first_run + 8u, runs); run++) {
            {#- A loop body must fit the CPU's cache of decoded instructions, or it runs at half the speed. #}
            {{- registers.multiply(weights, rolled=tokens >= 8, shuffled=subgroups) | indent(4) }}
        }
    }

    for (var token = tile.token; token < min(tile.token + TOKENS, params.tokens); token++) {
    {%- for step in (1, 2, 4) if subgroups and norm_weight and not inv_rms %}
        squares0 += subgroupShuffleXor(squares0, {{ step }}u);
    {%- endfor %}
    {%- for r in range(rows) %}
        if first_row + {{ r }}u < params.{{ weights[0] }}_rows {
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
