// The matrix product for software adapters. An invocation owns whole rows and there is no barrier.
// A CPU runs neighbouring invocations as the lanes of one vector register: a load from an address that they all share
// is a cheap broadcast, and any other is a slow gather. So they share the activations and gather only packed weights.
{% import "matmul/registers.wgsl" as registers with context %}

override WORKGROUP_SIZE: u32 = 8u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE * {{ rows }}u;
const TOKENS = {{ tokens }}u;

{% for w in products | sum(start=()) if bindings[w].kind == "packed" %}
// A CPU does not prefetch for gathers. So the workgroup's rows are first pulled into the cache by broadcast loads,
// one for each 64 bytes, as far as the cache is likely to hold them.
fn prefetch_{{ w }}(first_row: u32) -> u32 {
    let first = params.{{ w }}_start + first_row * params.{{ w }}_stride;
    let count = min(min(GROUP_ROWS, params.{{ w }}_rows - first_row) * params.{{ w }}_stride, 16384u);
    var words = 0u;
    for (var at = first; at < first + count; at += 32u) {
        words ^= {% for line in range(8) %}{{ w }}[at + {{ 4 * line }}u].x{{ ";" if loop.last else " ^ " }}{% endfor %}
    }
    return words;
}
{% endfor %}

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile) {
{%- for w in weights if bindings[w].kind == "packed" %}
    if prefetch_{{ w }}(tile.row) == 1u && params.tokens == 0u {
        output_store(0u, 0.0);  // never reached, but the compiler must now keep the loads
    }
{%- endfor %}
    let first_row = tile.row + tile.local * {{ rows }}u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += 8u) {
        {{- registers.load_blocks(weights, "first_run") }}
        for (var run = first_run; run < min(first_run + 8u, runs); run++) {
            {{- registers.multiply(weights) | indent(4) }}
        }
    }

    for (var token = tile.token; token < min(tile.token + TOKENS, params.tokens); token++) {
    {%- for r in range(rows) %}
        if first_row + {{ r }}u < params.{{ weights[0] }}_rows {
            finish(token, tile.column + row{{ r }}, vec2f({{ weights[0] }}_sum{{ r }}_0, {{ weights[-1] }}_sum{{ r }}_0), squares0);
        }
    {%- endfor %}
        {{- registers.next_token(weights) }}
    }
}
{% endfor %}
{% include "matmul/common.wgsl" %}
