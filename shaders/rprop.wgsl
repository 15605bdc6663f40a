// One step of torch.optim.Rprop, four values an invocation. The settings are eta_plus, eta_minus, step_min and step_max.
// Signs are taken from bits: drivers differ on NaN, and flush subnormals to zero.

// 0 for zero and for NaN, as in PyTorch.
fn sign_of(bits: vec4u) -> vec4f {
    let magnitude = bits & vec4u(0x7fffffffu);
    let sign = select(vec4f(1.0), vec4f(-1.0), bits != magnitude);
    return select(sign, vec4f(), (magnitude == vec4u()) | (magnitude > vec4u(0x7f800000u)));
}

// The magnitude times 2^75, and at most 2^76.
fn magnified(bits: vec4u) -> vec4f {
    let magnitude = min(bits & vec4u(0x7fffffffu), vec4u(0x40000000u));
    return select(bitcast<vec4f>(magnitude + (75u << 23u)), vec4f(vec4i(magnitude)) * 0x1p-74f, magnitude < vec4u(0x800000u));
}

{% macro load(name) -%}
{{ name ~ "_quad(quad)" if values.quads else "vec4f(NAME(at.x), NAME(at.y), NAME(at.z), NAME(at.w))".replace("NAME", name ~ "_load") }}
{%- endmacro -%}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let quad = group_index(workgroup) * 256u + local;
    if quad * 4u >= params.count {
        return;
    }
    let at = min(quad * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(params.count - 1u));  // a ragged end repeats its last value
    let now = bitcast<vec4u>({{ load("grad") }});
    let before = bitcast<vec4u>({{ load("prev_grad") }});
    // The sign of their f32 product, which is 0 where that is under half the smallest subnormal, 2^-150.
    let smaller = min(min(magnified(now), magnified(before)), vec4f(2.0));
    let agreement = select(vec4f(), sign_of(now) * sign_of(before), smaller * max(magnified(now), magnified(before)) > vec4f(1.0));

    let given = settings_quad(0u);
    let flipped = agreement < vec4f();
    let factor = select(select(vec4f(1.0), given.yyyy, flipped), given.xxxx, agreement > vec4f());
    let counted = select(now, vec4u(), flipped);
    let new_step_size = clamp({{ load("step_size") }} * factor, given.zzzz, given.wwww);
    let new_values = {{ load("values") }} - sign_of(counted) * new_step_size;
    let new_prev_grad = bitcast<vec4f>(counted);
{%- for name in ("step_size", "values", "prev_grad") %}
    {%- if values.quads %}
    {{ name }}_store_quad(quad, new_{{ name }});
    {%- else %}{% for i in "xyzw" %}
    {{ name }}_store(at.{{ i }}, new_{{ name }}.{{ i }});
    {%- endfor %}{% endif %}
{%- endfor %}
}
