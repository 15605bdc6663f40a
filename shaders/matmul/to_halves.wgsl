// Activations as f16, for matrix.wgsl. Each token is first scaled by a power of two that brings its largest value near
// the top of f16's range, so that none overflows and small ones keep their bits. Rows are padded with zeros to 64 values.
enable f16;
{{- use("lib/halves.wgsl") }}

// The quad's activations with the norm's weight, and zeros past the end of the row.
fn weighted(token: u32, quad: u32) -> vec4f {
    let own = min(quad, (params.columns - 1u) / 4u);
    return select(vec4f(), input_at(token, own) * norm_at(own), own == quad);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let token = token_of(workgroup);
    var squares = vec4f();
    var largest = vec4f();
    for (var quad = local; quad * 4u < params.columns; quad += LANES) {
        let x = input_at(token, quad);
        squares = fma(x, x, squares);
        largest = max(largest, abs(x * norm_at(quad)));
    }
    let scale = half_scale(largest_of(team_max(largest, local)));
    let factor = norm_factor(token, squares, local);

    let octets = (params.columns + 63u) / 64u * 8u;
    for (var octet = local; octet < octets; octet += LANES) {
        let words = pack_halves(weighted(token, 2u * octet) * scale.x, weighted(token, 2u * octet + 1u) * scale.x);
        rounded_store_quad(token * octets + octet, words);
    }
    if local == 0u {
        factors_store(token, factor * scale.y);
    }
}
{% include "matmul/rounding.wgsl" %}
