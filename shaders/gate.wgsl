// The FFN's middle step on its own, act(gate) · up, or with `grad_output` its two gradients.
{{- use("lib/activations.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.count {
        return;
    }
{%- if grad_output %}
    output_store(i, grad_output_load(i) * {{ activation }}_slope(gate_load(i)) * up_load(i));
    grad_up_store(i, grad_output_load(i) * {{ activation }}(gate_load(i)));
{%- else %}
    output_store(i, {{ activation }}(gate_load(i)) * up_load(i));
{%- endif %}
}
