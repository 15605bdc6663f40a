// output = an expression of up to three operands, each a number or a view with any strides. A negative stride wraps.
// Where the output is among the `wide` views, an invocation takes four neighbours along the last axis.
{{- use(*libraries) }}

fn apply({% for name, _, type in operands %}{{ name }}: {{ type }}, {% endfor %}) -> {{ result }} {
    return {{ result }}({{ expression }});
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    var index = group_index(workgroup) * 256u + local;
    if index >= params.count {
        return;
    }
    index *= {{ 4 if wide else 1 }}u;
{%- for axis in range(rank - 1, 0, -1) %}
    let i{{ axis }} = index % params.size{{ axis }};
    index /= params.size{{ axis }};
{%- endfor %}
    let i0 = index;
{%- for name in bindings %}
    let {{ name }}_at = params.{{ name }}_first{% for axis in range(rank) %} + i{{ axis }} * params.{{ name }}_stride{{ axis }}{% endfor %};
{%- endfor %}

{%- for name, stored, type in operands %}
    {%- if name in wide %}
    let {{ name }}_values = vec4<{{ type }}>({{ name }}_quad({{ name }}_at / 4u));
    {%- elif name in bindings %}
    let {{ name }}_values = vec4({{ type }}({{ name }}_load({{ name }}_at)));
    {%- else %}
    let {{ name }}_values = vec4({{ type }}({{ "params." ~ name ~ "_bits" if stored == "u32" else "bitcast<" ~ stored ~ ">(params." ~ name ~ "_bits)" }}));
    {%- endif %}
{%- endfor %}
{%- for i in ("xyzw" if wide else "x") %}
    let {{ i }} = apply({% for name, _, _ in operands %}{{ name }}_values.{{ i }}, {% endfor %});
{%- endfor %}
    {{ "output_store_quad(output_at / 4u, vec4(x, y, z, w))" if wide else "output_store(output_at, x)" }};
}
