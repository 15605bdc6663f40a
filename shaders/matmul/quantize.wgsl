// Activations as signed bytes, for tiled_int8.wgsl: x = step · byte + middle, with a step and a middle for each run of 32.
// An outlier has one sign, so a middle nearly halves the step of its run. An invocation takes one token's run.
// The result is indexed [run][piece][token]. Pieces 0 and 1 are the bytes of the run's halves, and piece 2 has the step,
// the middle, and step · the sum of the bytes.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let token = index % params.tokens;
    let run = index / params.tokens;
    if run * 32u >= params.columns {
        return;
    }
    // Floats are compared by their bits, so that a NaN of either sign becomes the step and reaches the result.
    var positive = vec4i();
    var negative = vec4u(0x80000000u);
{%- for q in range(8) %}
    let x{{ q }} = input_at(token, run * 8u + {{ q }}u) * norm_at(run * 8u + {{ q }}u);
    positive = max(positive, bitcast<vec4i>(x{{ q }}));
    negative = max(negative, bitcast<vec4u>(x{{ q }}));
{%- endfor %}
    let highest = bitcast<f32>(max(max(positive.x, positive.y), max(positive.z, positive.w)));
    let lowest = bitcast<f32>(max(max(negative.x, negative.y), max(negative.z, negative.w)));
    let step = (highest - lowest) / 254.0;
    let inverse = 1.0 / max(step, 1e-37);
    // A whole number of steps, so that the zeros past the end of a row stay zeros.
    let middle = round(lowest * inverse) + 128.0;
    var sums = vec4f();
{%- for q in range(8) %}
    let bytes{{ q }} = min(round(x{{ q }} * inverse) - middle, vec4f(127.0));
    sums += bytes{{ q }};
{%- endfor %}
    let at = run * 3u * params.tokens + token;
{%- for half in range(2) %}
    quantized_store_quad(at + {{ half }}u * params.tokens, vec4u({% for q in range(4 * half, 4 * half + 4) %}pack4xI8(vec4i(bytes{{ q }})), {% endfor %}));
{%- endfor %}
    quantized_store_quad(at + 2u * params.tokens, bitcast<vec4u>(step * vec4f(1.0, middle, dot(sums, vec4f(1.0)), 0.0)));
}
{% include "matmul/input.wgsl" %}
