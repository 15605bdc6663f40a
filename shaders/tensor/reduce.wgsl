// One pass of a reduction: [outer, length, inner] becomes [outer, blocks, inner]. Block b takes rows b, b + blocks and so
// on, which keeps the loads of neighbouring invocations together.
{{- use("lib/math.wgsl") }}

fn combined(a: {{ type }}, b: {{ type }}) -> {{ type }} {
    return {{ {"sum": "a + b", "prod": "a * b"}.get(kind, kind ~ ("imum" if type == "f32" else "") ~ "(a, b)") }};
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    if index >= params.count {
        return;
    }
    let block = index / params.inner % params.blocks;
    let first = index / params.inner / params.blocks * params.length * params.inner + index % params.inner;
    var total = {{ {"sum": type ~ "(0)", "prod": type ~ "(1)"}.get(kind, "input_load(first + block * params.inner)") }};
    for (var row = block; row < params.length; row += params.blocks) {
        total = combined(total, input_load(first + row * params.inner));
    }
    output_store(index, total);
}
