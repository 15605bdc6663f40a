// Activations as integers, with a step for each run of 32. The result is indexed [run][piece][token], and a piece is 16
// bytes. integers.wgsl multiplies them.
{%- if activations == "int8" %}
// x = step · byte + middle. An outlier has one sign, so a middle nearly halves the step of its run.
// Pieces 0 and 1 are the bytes of the run's halves. Piece 2 has the step, the middle, and step · the sum of the bytes.
const PIECES = 3u;
{%- else %}
// x = step · (256 · high + low), where both are signed bytes.
// Pieces 0 and 1 are the high bytes of the run's halves, and 3 and 4 the low ones. Piece 2 has the step, minus the sum
// of the first half's integers, step · the sum of all, and minus the sum of the second half's.
const PIECES = 5u;
{%- endif %}

fn store_piece(token: u32, run: u32, piece: u32, words: vec4u) {
    rounded_store_quad((run * PIECES + piece) * params.tokens + token, words);
}

{% macro store_bytes(first_piece, name) -%}
{%- for half in range(2) %}
    store_piece(token, run, {{ first_piece + half }}u, vec4u({% for q in range(4 * half, 4 * half + 4) %}pack4xI8({{ name }}{{ q }}), {% endfor %}));
{%- endfor %}
{%- endmacro %}

// Returns the squares of the run's activations.
fn round_run(token: u32, run: u32) -> vec4f {
    var squares = vec4f();
    // Floats are compared by their bits, so that a NaN of either sign becomes the step and reaches the result.
    var positive = vec4i();
    var negative = vec4u(0x80000000u);
{%- for q in range(8) %}
    let plain{{ q }} = input_at(token, run * 8u + {{ q }}u);
    let x{{ q }} = plain{{ q }} * norm_at(run * 8u + {{ q }}u);
    squares = fma(plain{{ q }}, plain{{ q }}, squares);
    positive = max(positive, bitcast<vec4i>(x{{ q }}));
    negative = max(negative, bitcast<vec4u>(x{{ q }}));
{%- endfor %}
    let highest = bitcast<u32>(max(max(positive.x, positive.y), max(positive.z, positive.w)));
    let lowest = max(max(negative.x, negative.y), max(negative.z, negative.w));
{%- if activations == "int8" %}
    var sums = vec4f();
    let step = (bitcast<f32>(highest) - bitcast<f32>(lowest)) / 254.0;
    let inverse = 1.0 / max(step, 1e-37);
    // A whole number of steps, so that the zeros past the end of a row stay zeros.
    let middle = round(bitcast<f32>(lowest) * inverse) + 128.0;
    {%- for q in range(8) %}
    let steps{{ q }} = min(round(x{{ q }} * inverse) - middle, vec4f(127.0));
    let bytes{{ q }} = vec4i(steps{{ q }});
    sums += steps{{ q }};
    {%- endfor %}
    {{- store_bytes(0, "bytes") }}
    store_piece(token, run, 2u, bitcast<vec4u>(step * vec4f(1.0, middle, dot(sums, vec4f(1.0)), 0.0)));
{%- else %}
    let step = bitcast<f32>(max(highest, lowest & 0x7fffffffu)) / (127.0 * 256.0);
    let inverse = 1.0 / max(step, 1e-37);
    {%- for q in range(8) %}
    let low{{ q }} = vec4i(round(x{{ q }} * inverse));  // packing keeps its last 8 bits
    let high{{ q }} = (low{{ q }} + 128) >> vec4u(8u);
    {%- endfor %}
    {{- store_bytes(0, "high") }}
    {{- store_bytes(3, "low") }}
    let sums = vec2i(dot(low0 + low1 + low2 + low3, vec4i(1)), dot(low4 + low5 + low6 + low7, vec4i(1)));
    let floats = bitcast<vec2u>(step * vec2f(1.0, f32(sums.x + sums.y)));
    store_piece(token, run, 2u, vec4u(floats, bitcast<vec2u>(-sums)).xzyw);
{%- endif %}
    return squares;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let token = token_of(workgroup);
    var squares = vec4f();
    for (var first = 0u; first * 32u < params.columns; first += LANES) {
        let run = first + local;
        if run * 32u < params.columns {
            squares += round_run(token, run);
        }
    }
    let factor = norm_factor(token, squares, local);
    if local == 0u {
        factors_store(token, factor);
    }
}
{% include "matmul/rounding.wgsl" %}
