def increment(device, tensor):
    """The user's own pipeline and bind group: each workgroup adds 1 to its element."""
    code = """@group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { x[id.x] += 1.0; }"""
    pipeline = device.wgpu.create_compute_pipeline(
        layout="auto", compute={"module": device.wgpu.create_shader_module(code=code)}
    )
    entries = [{"binding": 0, "resource": {"buffer": tensor.buffer}}]
    return pipeline, device.wgpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
