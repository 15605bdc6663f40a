// A convolution whose groups would leave a tile nearly empty, as depthwise ones do. An invocation has several pixels of
// one feature. Its neighbours have the next taps where the sum is split, and otherwise the next pixels.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let step = (params.pixels + {{ pixels - 1 }}u) / {{ pixels }}u;
    let index = group_index(workgroup) * 64u + local;
    let split = index % params.splits;
    let first = index / params.splits % step;
    let plane = index / params.splits / step;
    let feature = plane % params.feature;
    let group = plane / params.feature;
    if group >= params.group {
        return;
    }
{%- for p in range(pixels) %}
    let pixel{{ p }} = pixel_at(group, first + {{ p }}u * step);
    var sum{{ p }} = 0.0;
{%- endfor %}
    let own_filter = filter_at(group, feature);
    for (var column = split; column < params.columns; column += params.splits) {
        let tap = tap_at(column);
        let weight = filter_value(own_filter, tap);
    {%- for p in range(pixels) %}
        sum{{ p }} += weight * window_value(pixel{{ p }}, tap);
    {%- endfor %}
    }
{%- for p in range(pixels) %}
    if first + {{ p }}u * step < params.pixels {
        output_store(output_at(feature, pixel{{ p }}, split), with_bias(group, feature, split, sum{{ p }}));
    }
{%- endfor %}
}

{% include "convolution/windows.wgsl" %}
