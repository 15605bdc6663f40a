// The end of a product that was split along its sums: an invocation adds up one result's shares, in a fixed order.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 256u + local;
    let count = params.tokens * params.width;
    if index >= count {
        return;
    }
    var sums = vec2f();
    for (var at = index; at < count * params.splits; at += count) {
        sums += vec2f({{ "partials_load(2u * at), partials_load(2u * at + 1u)" if gated else "partials_load(at)" }});
    }
    finish(index / params.width, index % params.width, sums, 0.0);
}
{% include "matmul/epilogue.wgsl" %}
