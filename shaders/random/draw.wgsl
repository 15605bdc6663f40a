// One draw an element, from the element's own index: JAX's streams.
{{- use("lib/threefry.wgsl") }}

// √2 · erfinv(u) for u uniform in (−1, 1), by Giles's polynomials ("Approximating the erfinv function").
fn normal_from(bits: u32) -> f32 {
    // 1 + u and 1 − u come from integers, so that no reordering by a compiler can lose the tails.
    let steps = i32(bits >> 9u) * 4 + 1;
    let u = f32(steps - 0x1000000) * 0x1p-24f;
    let w = -log(f32(steps) * 0x1p-24f * (f32(0x2000000 - steps) * 0x1p-24f));
    var p = vec2f(2.81022636e-08, -0.000200214257);
    let x = vec2f(w - 2.5, sqrt(max(w, 0.0)) - 3.0);
    p = p * x + vec2f(3.43273939e-07, 0.000100950558);
    p = p * x + vec2f(-3.5233877e-06, 0.00134934322);
    p = p * x + vec2f(-4.39150654e-06, -0.00367342844);
    p = p * x + vec2f(0.00021858087, 0.00573950773);
    p = p * x + vec2f(-0.00125372503, -0.0076224613);
    p = p * x + vec2f(-0.00417768164, 0.00943887047);
    p = p * x + vec2f(0.246640727, 1.00167406);
    p = p * x + vec2f(1.50140941, 2.83297682);
    return 1.41421356 * select(p.y, p.x, w < 5.0) * u;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.count {
        return;
    }
    let stream = vec2u(key_load(0u), key_load(1u));
{%- if kind == "dropout" %}
    let kept = uniform_from(random_bits(threefry(stream, vec2u(0u, params.layer)), params.first + i)) < params.a;
    floats_store(i, select(0.0, operand_load(i) * params.b, kept));
{%- else %}
    let bits = random_bits(stream, params.first + i);
{%- if kind == "bits" %}
    words_store(i, bits);
{%- elif kind == "bernoulli" %}
    words_store(i, u32(uniform_from(bits) < {{ "operand_load(i)" if operand else "params.a" }}));
{%- elif kind == "uniform" %}
    floats_store(i, max(params.a, uniform_from(bits) * params.b + params.a));
{%- else %}
    floats_store(i, normal_from(bits));
{%- endif %}
{%- endif %}
}
