// Rotary position embedding. An invocation turns one pair of values.
{% import "lib/batches.wgsl" as batches %}
{{ batches.prelude(bindings) }}

// The cosine and sine, within 1e-6. WGSL promises only 5e-4 of its own.
fn unit_vector(turns: f32) -> vec2f {
    let quarters = round(4.0 * turns);
    let x = (4.0 * turns - quarters) * 1.5707963;
    let s = x * x;
    let near = vec2f(
        1.0 - s * (1.0 / 2.0 - s * (1.0 / 24.0 - s * (1.0 / 720.0 - s * (1.0 / 40320.0)))),
        x * (1.0 - s * (1.0 / 6.0 - s * (1.0 / 120.0 - s * (1.0 / 5040.0)))),
    );
    let turned = select(near, vec2f(-near.y, near.x), (i32(quarters) & 1) != 0);
    return select(turned, -turned, (i32(quarters) & 2) != 0);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 256u + local;
    let batch = batch_index(index / params.pairs);
    if batch.x >= params.batch0 {
        return;
    }
    {%- for name in bindings %}
    let {{ name }}_at = {{ name }}_batch(batch) + index % params.pairs * params.{{ name }}_pairs;
    {%- endfor %}
    // A frequency is a 64-bit fraction of a turn. The product with its high word wraps, which drops whole turns exactly.
    let position = positions_load(positions_at);
    let high = bitcast<i32>(frequencies_load(frequencies_at) * bitcast<u32>(position));
    let low = f32(frequencies_load(frequencies_at + 1u)) * 0x1p-32f * f32(position);
    let turn = unit_vector((f32(high) + low) * 0x1p-32f * params.direction);
    let a = input_load(input_at);
    let b = input_load(input_at + params.input_partner);
    output_store(output_at, a * turn.x - b * turn.y);
    output_store(output_at + params.output_partner, a * turn.y + b * turn.x);
}
