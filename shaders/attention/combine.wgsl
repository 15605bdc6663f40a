// The end of attention: each query's partial results are merged and divided by the sum of the weights.
// A head's sink is one more score, which takes its share of the softmax and has no value.
{{- use("attention/merge.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let quads = (params.head_size + 3u) / 4u;
    let index = group_index(workgroup) * 64u + local;
    let query = index / quads;
    if query >= params.queries {
        return;
    }
    var softmax = vec2f(-1e30, 0.0);
    var sum = vec4f();
    // Four splits are loaded together, since so few invocations cannot hide the wait for each.
    for (var first = 0u; first < params.splits; first += 4u) {
{%- for n in range(4) %}
        let partial{{ n }} = (query * params.splits + min(first + {{ n }}u, params.splits - 1u)) * (params.padded_size / 4u + 1u);
        let softmax{{ n }} = partials_quad(partial{{ n }}).xy;
        let sum{{ n }} = partials_quad(partial{{ n }} + 1u + index % quads);
{%- endfor %}
{%- for n in range(4) %}
        let factors{{ n }} = select(vec2f(1.0, 0.0), merge_factors(softmax, softmax{{ n }}), first + {{ n }}u < params.splits);
        softmax = merged_softmax(softmax, softmax{{ n }}, factors{{ n }});
        sum = merged_sums(sum, sum{{ n }}, factors{{ n }});
{%- endfor %}
    }
{%- if sinks %}
    let sink = vec2f(sinks_load(query % params.heads), 1.0);
    let factors = merge_factors(softmax, sink);
    softmax = merged_softmax(softmax, sink, factors);
    sum *= factors.x;
{%- endif %}
    let result = sum / softmax.y;
    let dimension = index % quads * 4u;
    let at = query * params.head_size + dimension;
    output_store(at, result.x);
    output_store(at + 1u, result.y);
    if dimension + 2u < params.head_size {  // a head's size is even
        output_store(at + 2u, result.z);
        output_store(at + 3u, result.w);
    }
}
