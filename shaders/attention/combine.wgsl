// The end of attention: each query's partial results are merged and divided by the sum of the weights.
// A head's sink is one more score, which takes its share of the softmax and has no value.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let quads = (params.head_size + 3u) / 4u;
    let index = group_index(workgroup) * 64u + local;
    let query = index / quads;
    if query >= params.queries {
        return;
    }
    var largest = {{ "sinks_load(query % params.heads)" if sinks else "-1e30" }};
    var total = {{ "1.0" if sinks else "0.0" }};
    var sum = vec4f();
    for (var split = 0u; split < params.splits; split++) {
        let partial = (query * params.splits + split) * (params.padded_size / 4u + 1u);
        let softmax = partials_quad(partial);
        let factors = exp(vec2f(largest, softmax.x) - max(largest, softmax.x));
        largest = max(largest, softmax.x);
        total = total * factors.x + softmax.y * factors.y;
        sum = sum * factors.x + partials_quad(partial + 1u + index % quads) * factors.y;
    }
    let result = sum / total;
    let dimension = index % quads * 4u;
    let at = query * params.head_size + dimension;
    output_store(at, result.x);
    output_store(at + 1u, result.y);
    if dimension + 2u < params.head_size {  // a head's size is even
        output_store(at + 2u, result.z);
        output_store(at + 3u, result.w);
    }
}
