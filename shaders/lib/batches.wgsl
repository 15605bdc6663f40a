{# Three leading axes with any strides, as kernels/batches.py passes them. Negative strides work by wrapping. #}

{% macro prelude(names) -%}
// Past the end, x is params.batch0 or more.
fn batch_index(flat: u32) -> vec3u {
    return vec3u(flat / params.batch2 / params.batch1, flat / params.batch2 % params.batch1, flat % params.batch2);
}
{% for name in names %}
fn {{ name }}_batch(batch: vec3u) -> u32 {
    return params.{{ name }}_first + batch.x * params.{{ name }}_batch0 + batch.y * params.{{ name }}_batch1 + batch.z * params.{{ name }}_batch2;
}
{% endfor %}
{%- endmacro %}
