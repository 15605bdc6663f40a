// Activations as signed bytes with a scale for each run of 32, for tiled_int8.wgsl. An invocation takes one token's run.
// The result is indexed [run][piece][token]. Pieces 0 and 1 are the bytes of the run's halves, and piece 2 is four
// floats: the scale, the sum of each half's rounded values, and the sum of both.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let token = index % params.tokens;
    let run = index / params.tokens;
    if run * 32u >= params.columns {
        return;
    }
    // Magnitudes are compared as integers, so that a NaN or an infinity becomes the scale and reaches the result.
    var largest = vec4u();
{%- for q in range(8) %}
    let x{{ q }} = input_at(token, run * 8u + {{ q }}u) * norm_at(run * 8u + {{ q }}u);
    largest = max(largest, bitcast<vec4u>(x{{ q }}) & vec4u(0x7fffffffu));
{%- endfor %}
    let scale = bitcast<f32>(max(max(largest.x, largest.y), max(largest.z, largest.w))) / 127.0;
    let inverse = 1.0 / max(scale, 1e-37);
{%- for q in range(8) %}
    let rounded{{ q }} = round(x{{ q }} * inverse);
{%- endfor %}
    let at = run * 3u * params.tokens + token;
{%- for half in range(2) %}
    quantized_store_quad(at + {{ half }}u * params.tokens, vec4u({% for q in range(4 * half, 4 * half + 4) %}pack4xI8(vec4i(rounded{{ q }})), {% endfor %}));
{%- endfor %}
    let first = scale * dot(rounded0 + rounded1 + rounded2 + rounded3, vec4f(1.0));
    let second = scale * dot(rounded4 + rounded5 + rounded6 + rounded7, vec4f(1.0));
    quantized_store_quad(at + 2u * params.tokens, bitcast<vec4u>(vec4f(scale, first, second, first + second)));
}
{% include "matmul/input.wgsl" %}
