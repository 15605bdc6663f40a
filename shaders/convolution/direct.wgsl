// A convolution whose groups would leave a tile nearly empty, as depthwise ones do. An invocation has four pixels of
// one feature. Its neighbours have the next taps where the sum is split, and otherwise the next pixels.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let quarter = (params.pixels + 3u) / 4u;
    let index = group_index(workgroup) * 64u + local;
    let split = index % params.splits;
    let first = index / params.splits % quarter;
    let plane = index / params.splits / quarter;
    let feature = plane % params.feature;
    let group = plane / params.feature;
    if group >= params.group {
        return;
    }
{%- for p in range(4) %}
    let pixel{{ p }} = pixel_at(group, first + {{ p }}u * quarter);
{%- endfor %}
    let own_filter = filter_at(group, feature);
    var sums = vec4f();
    for (var column = split; column < params.columns; column += params.splits) {
        let tap = tap_at(column);
        sums += filter_value(own_filter, tap) * vec4f({% for p in range(4) %}window_value(pixel{{ p }}, tap), {% endfor %});
    }
{%- for p in range(4) %}
    if first + {{ p }}u * quarter < params.pixels {
        store_result(group, feature, pixel{{ p }}, split, sums[{{ p }}]);
    }
{%- endfor %}
}

{% include "convolution/windows.wgsl" %}
