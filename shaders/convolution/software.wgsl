// A convolution for a software adapter, where a barrier is slow and a load is a gather unless all lanes want one value.
// An invocation has a few pixels of all the workgroup's features. So the taps and the filters are the same in every lane.
{% set quads = range(features // 4) %}
const SIZE = {{ size }}u;

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let part = part_at(group_index(workgroup), {{ features }}u, {{ pixels }}u * SIZE);
    if part.group >= params.group {
        return;
    }
{%- for f in range(features) %}
    let filter{{ f }} = filter_at(part.group, min(part.feature + {{ f }}u, params.feature - 1u));
{%- endfor %}
{%- for p in range(pixels) %}
    let index{{ p }} = part.pixel + local + {{ p }}u * SIZE;
    let pixel{{ p }} = pixel_at(part.group, index{{ p }});
    {%- for q in quads %}
    var sums{{ p }}_{{ q }} = vec4f(0.0);
    {%- endfor %}
{%- endfor %}

    // Each turn of a loop stores all the sums under the lanes' mask, so a turn has several taps.
    let turns = share_of(part.split, (params.columns + {{ taps - 1 }}u) / {{ taps }}u);
    for (var turn = turns.x; turn < turns.y; turn++) {
{%- for t in range(taps) %}
        let tap{{ t }} = tap_at(turn * {{ taps }}u + {{ t }}u);
    {%- for p in range(pixels) %}
        let value{{ t }}_{{ p }} = window_value(pixel{{ p }}, tap{{ t }});
    {%- endfor %}
{%- endfor %}
{%- for q in quads %}
    {%- for t in range(taps) %}
        let weights{{ t }}_{{ q }} = vec4f({% for f in range(4) %}filter_value(filter{{ 4 * q + f }}, tap{{ t }}), {% endfor %});
        {%- for p in range(pixels) %}
        sums{{ p }}_{{ q }} = fma(weights{{ t }}_{{ q }}, vec4f(value{{ t }}_{{ p }}), sums{{ p }}_{{ q }});
        {%- endfor %}
    {%- endfor %}
{%- endfor %}
    }
{% for p in range(pixels) %}
    if index{{ p }} < params.pixels {
        var sums = array({% for q in quads %}sums{{ p }}_{{ q }}, {% endfor %});
        for (var own = 0u; own < min({{ features }}u, params.feature - part.feature); own++) {
            let feature = part.feature + own;
            let result = with_bias(part.group, feature, part.split, sums[own / 4u][own % 4u]);
            output_store(output_at(feature, pixel{{ p }}, part.split), result);
        }
    }
{%- endfor %}
}

{% include "convolution/windows.wgsl" %}
