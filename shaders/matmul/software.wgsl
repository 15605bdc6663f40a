// The matrix product for software adapters. An invocation owns whole rows and there is no barrier.
// A CPU runs neighbouring invocations as the lanes of one vector register: a load from an address that they all share
// is a cheap broadcast, and any other is a slow gather. So they share the activations and gather only packed weights.
{% import "matmul/registers.wgsl" as registers with context %}

override WORKGROUP_SIZE: u32 = 8u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE * {{ rows }}u;
const TOKENS = {{ tokens }}u;

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile) {
    let first_row = tile.row + tile.local * {{ rows }}u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += 8u) {
        {{- registers.load_blocks(weights, "first_run") }}
        for (var run = first_run; run < min(first_run + 8u, runs); run++) {
            {{- registers.multiply(weights) | indent(4) }}
        }
    }

    // One loop over the results keeps a single copy of the epilogue, which would otherwise be most of the shader.
    var sums = array(
    {%- for t in range(tokens) %}{% for r in range(rows) %}
        vec3f({{ weights[0] }}_sum{{ r }}_{{ t }}, {{ weights[-1] }}_sum{{ r }}_{{ t }}, squares{{ t }}),
    {%- endfor %}{% endfor %}
    );
    for (var i = 0u; i < min(TOKENS, params.tokens - tile.token) * {{ rows }}u; i++) {
        let row = first_row + i % {{ rows }}u;
        if row < params.{{ weights[0] }}_rows {
            finish(tile.token + i / {{ rows }}u, tile.column + row, sums[i].xy, sums[i].z);
        }
    }
}
{% endfor %}
{% include "matmul/common.wgsl" %}
