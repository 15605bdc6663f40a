{# What the schedules in integers share. to_integers.wgsl has rounded the activations, and the weights' quants stay bytes.
   So one instruction multiplies four pairs, and the scales are applied once a run. #}
const ONES = vec4u(0x01010101u);

// A run as signed bytes.
struct Pieces {
    first: vec4u,
    second: vec4u,
    scales: vec4f,
}

// The bytes that follow those, in activations of 16 bits.
struct LowBytes {
    first: vec4u,
    second: vec4u,
    sums: vec2i,  // of each half's whole integers, negated
}

fn add_dot(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

{% for w in products | sum(start=()) %}
{%- set format = bindings[w].format %}
{#- Quants below 128 are signed bytes as they stand. With 16 bits, their zero is taken off the sums at no cost. #}
{%- set kept_zero = format.zero if activations == "int16" and format.zero < 128 else 0 %}
// The quants as signed bytes. The scales are each half's factor, the run's sum, and its offset.
fn {{ w }}_pieces(packed: {{ w }}_Run) -> Pieces {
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
    let sum = dot(scales.xy, vec2f(vec2i(add_dot(0, signed0, ONES), add_dot(0, signed1, ONES)))) + 32.0 * offset;
    return Pieces(signed0, signed1, vec4f(scales.xy, sum, offset));
}

{%- if activations == "int8" %}

fn {{ w }}_add_run(w: Pieces, x: Pieces, before: f32) -> f32 {
    {%- if format.scale_size == 32 %}
    let products = f32(add_dot(add_dot(0, w.first, x.first), w.second, x.second)) * w.scales.x;
    {%- else %}
    let products = fma(f32(add_dot(0, w.first, x.first)), w.scales.x, f32(add_dot(0, w.second, x.second)) * w.scales.y);
    {%- endif %}
    let sum = fma(products, x.scales.x, fma(w.scales.z, x.scales.y, before));
{%- else %}

fn {{ w }}_add_run(w: Pieces, x: Pieces, low: LowBytes, before: f32) -> f32 {
    let zeros = low.sums * {{ kept_zero }};
    {%- if format.scale_size == 32 %}
    let high = add_dot(add_dot(0, w.first, x.first), w.second, x.second);
    let products = f32(add_dot(add_dot((high << 8u) + (zeros.x + zeros.y), w.first, low.first), w.second, low.second)) * w.scales.x;
    {%- else %}
    let first = add_dot((add_dot(0, w.first, x.first) << 8u) + zeros.x, w.first, low.first);
    let second = add_dot((add_dot(0, w.second, x.second) << 8u) + zeros.y, w.second, low.second);
    let products = fma(f32(first), w.scales.x, f32(second) * w.scales.y);
    {%- endif %}
    let sum = fma(products, x.scales.x, before);
{%- endif %}
    return {{ "sum" if format.zero else "fma(w.scales.w, x.scales.z, sum)" }};
}
{% endfor %}
