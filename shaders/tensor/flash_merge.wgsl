// The end of attention whose keys were split. An invocation joins one quad of a query's shares, in a fixed order.
{{- use("lib/softmax.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let row = index / params.value_quads;
    let quad = index % params.value_quads;
    if row >= params.rows {
        return;
    }
    var sum = vec4f();
    var largest = LOWEST;
    var total = 0.0;
    // Four shares at a time, so that their loads are in flight together.
    for (var first = 0u; first < params.splits; first += 4u) {
        let splits = first + vec4u(0u, 1u, 2u, 3u);
        let at = row * params.splits + min(splits, vec4u(params.splits - 1u));
        let peaks = vec4f({% for i in "xyzw" %}share_statistics_load(2u * at.{{ i }}), {% endfor %});
        let totals = vec4f({% for i in "xyzw" %}share_statistics_load(2u * at.{{ i }} + 1u), {% endfor %});
        let outputs = mat4x4f({% for i in "xyzw" %}select(vec4f(), shares_quad(at.{{ i }} * params.value_quads + quad), splits.{{ i }} < params.splits), {% endfor %});
        let peak = max(largest, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
        let shrink = decay(vec4f(largest - peak)).x;
        let weights = select(vec4f(), totals * decay(peaks - peak), splits < vec4u(params.splits));
        sum = sum * shrink + outputs * weights;
        total = total * shrink + dot(weights, vec4f(1.0));
        largest = peak;
    }
    result_store_quad(index, sum * reciprocal(vec4f(total)));
    if quad == 0u {
        statistics_store(2u * row, largest);
        statistics_store(2u * row + 1u, total);
    }
}
