{# What the schedules in integers share. to_integers.wgsl has rounded the activations, and the weights' quants stay bytes.
   So one instruction multiplies four pairs, and the scales are applied once a run. #}
const ONES = vec4u(0x01010101u);

// A run as signed bytes, in two halves.
struct Bytes {
    first: vec4u,
    second: vec4u,
}

// weight = the factor of its half · byte + offset
struct WeightRun {
    bytes: Bytes,
    factors: vec2f,
    total: f32,  // of the run's weights
    offset: f32,
}
{%- if activations == "int8" %}

// x = step · byte + middle
struct InputRun {
    bytes: Bytes,
    step: f32,
    middle: f32,
    total: f32,  // of step · byte
}

fn input_run(first: vec4u, second: vec4u, scales: vec4u) -> InputRun {
    let floats = bitcast<vec4f>(scales);
    return InputRun(Bytes(first, second), floats.x, floats.y, floats.z);
}
{%- else %}

// x = step · (256 · high + low)
struct InputRun {
    high: Bytes,
    low: Bytes,
    step: f32,
    total: f32,           // of x
    negated_sums: vec2i,  // of each half's integers
}

fn input_run(first: vec4u, second: vec4u, scales: vec4u, low_first: vec4u, low_second: vec4u) -> InputRun {
    let floats = bitcast<vec4f>(scales);
    return InputRun(Bytes(first, second), Bytes(low_first, low_second), floats.x, floats.z, bitcast<vec2i>(scales.yw));
}
{%- endif %}

fn add_dot(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn add_whole_dot(sum: i32, a: Bytes, b: Bytes) -> i32 {
    return add_dot(add_dot(sum, a.first, b.first), a.second, b.second);
}

{% for w in products | sum(start=()) %}
{%- set format = bindings[w].format %}
{#- Quants below 128 are signed bytes as they stand. With 16 bits, their zero is taken off the sums at no cost. #}
{%- set kept_zero = format.zero if activations == "int16" and format.zero < 128 else 0 %}
fn {{ w }}_integers(packed: {{ w }}_Run) -> WeightRun {
    {%- for half in range(2) %}
    let bytes{{ half }} = vec4u({% for q in range(4 * half, 4 * half + 4) %}{{ format.name }}_bytes(packed, {{ q }}u), {% endfor %});
        {%- if format.zero == kept_zero %}
    let signed{{ half }} = bytes{{ half }};
        {%- else %}
    let signed{{ half }} = (bytes{{ half }} + {{ 128 - format.zero }}u * ONES) ^ (128u * ONES);
        {%- endif %}
    {%- endfor %}
    let scales = {{ format.name }}_scales(packed);
    let offset = {{ "0.0" if format.zero else "scales.z" }};
    let total = dot(scales.xy, vec2f(vec2i(add_dot(0, signed0, ONES), add_dot(0, signed1, ONES)))) + 32.0 * offset;
    return WeightRun(Bytes(signed0, signed1), scales.xy, total, offset);
}

fn {{ w }}_add_run(w: WeightRun, x: InputRun, before: f32) -> f32 {
{%- if activations == "int8" and format.scale_size == 32 %}
    let products = f32(add_whole_dot(0, w.bytes, x.bytes)) * w.factors.x;
{%- elif format.scale_size == 32 %}
    let zeros = (x.negated_sums.x + x.negated_sums.y) * {{ kept_zero }};
    let products = f32(add_whole_dot((add_whole_dot(0, w.bytes, x.high) << 8u) + zeros, w.bytes, x.low)) * w.factors.x;
{%- else %}
    {%- for half in ("first", "second") %}
        {%- if activations == "int8" %}
    let {{ half }} = add_dot(0, w.bytes.{{ half }}, x.bytes.{{ half }});
        {%- else %}
    let {{ half }}_high = (add_dot(0, w.bytes.{{ half }}, x.high.{{ half }}) << 8u) + x.negated_sums[{{ loop.index0 }}] * {{ kept_zero }};
    let {{ half }} = add_dot({{ half }}_high, w.bytes.{{ half }}, x.low.{{ half }});
        {%- endif %}
    {%- endfor %}
    let products = fma(f32(first), w.factors.x, f32(second) * w.factors.y);
{%- endif %}
    let sum = fma(products, x.step, {{ "fma(w.total, x.middle, before)" if activations == "int8" else "before" }});
    return {{ "sum" if format.zero else "fma(w.offset, x.total, sum)" }};
}
{% endfor %}
