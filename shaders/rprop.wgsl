// One step of Rprop for a tensor whose state is in tensors of the user's, four values an invocation.
{{- use("optim/rprop.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let quad = group_index(workgroup) * 256u + local;
    if quad * 4u >= params.count {
        return;
    }
    let at = min(quad * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(params.count - 1u));  // a ragged end repeats its last value
{%- for name in ("values", "grad", "prev_grad", "step_size") %}
    {%- if values.quads %}
    let old_{{ name }} = {{ name }}_quad(quad);
    {%- else %}
    let old_{{ name }} = vec4f({{ name }}_load(at.x), {{ name }}_load(at.y), {{ name }}_load(at.z), {{ name }}_load(at.w));
    {%- endif %}
{%- endfor %}

    let rule = Rule(params.eta_plus, params.eta_minus, params.step_min, params.step_max);
{%- for i in "xyzw" %}
    let {{ i }} = updated(rule, old_values.{{ i }}, old_grad.{{ i }}, vec2f(old_prev_grad.{{ i }}, old_step_size.{{ i }}));
{%- endfor %}

{%- for name, part in [("values", 0), ("prev_grad", 1), ("step_size", 2)] %}
    {%- if values.quads %}
    {{ name }}_store_quad(quad, vec4f(x[{{ part }}], y[{{ part }}], z[{{ part }}], w[{{ part }}]));
    {%- else %}{% for i in "xyzw" %}
    {{ name }}_store(at.{{ i }}, {{ i }}[{{ part }}]);
    {%- endfor %}{% endif %}
{%- endfor %}
}
