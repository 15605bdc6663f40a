// The gradients of act(gate) · up for each pair of a token and an expert, and the gradient of the pair's weight in the
// sum. A workgroup takes one place of one tile. `gate` and `up` come without their biases, and their gradients replace them.
//
// The weight's gradient is grad_output · (down(gated) + down_bias). Its first term equals grad_gated · gated, so the down
// projection need not be run again.
{{- use("lib/activations.wgsl") }}

const SIZE = 64u;

var<workgroup> shares: array<f32, SIZE>;

// The gated value, and its slopes for the gate and for the up projection.
fn gated_and_slopes(gate_sum: f32, up_sum: f32) -> vec3f {
{%- if activation == "clamped_swiglu" %}
    let slopes = clamped_swiglu_slopes(gate_sum, up_sum, params.alpha, params.limit);
    return vec3f(clamped_swiglu(gate_sum, up_sum, params.alpha, params.limit), slopes);
{%- else %}
    let activated = {{ activation }}(gate_sum);
    return vec3f(activated * up_sum, {{ activation }}_slope(gate_sum) * up_sum, activated);
{%- endif %}
}

// Does one invocation's columns, and returns their share of the weight's gradient.
fn own_columns(expert: u32, place: u32, local: u32) -> f32 {
    var share = 0.0;
    for (var column = local; column < params.width; column += SIZE) {
        let at = place * params.width + column;
        var sums = vec2f(gate_load(at), up_load(at));
{%- if gate_up_bias %}
        let bias_at = 2u * (expert * params.width + column);
        sums += vec2f(gate_up_bias_load(bias_at), gate_up_bias_load(bias_at + 1u));
{%- endif %}
        let products = grad_gated_load(at) * gated_and_slopes(sums.x, sums.y);
        share += products.x;
        gate_store(at, products.y);
        up_store(at, products.z);
    }
{%- if down_bias %}
    for (var column = local; column < params.hidden; column += SIZE) {
        share += grad_output_load(place * params.hidden + column) * down_bias_load(expert * params.hidden + column);
    }
{%- endif %}
    return share;
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) / params.tile_size;
    let tile = tiles_quad(min(index, params.tile_count - 1u));
    let place = tile.y + group_index(workgroup) % params.tile_size;
    let has_pair = index < params.tile_count && place < tile.z;
    if has_pair {
        shares[local] = own_columns(tile.x, place, local);
    }
    workgroupBarrier();
    if has_pair && local == 0u {
        var total = 0.0;
        for (var i = 0u; i < SIZE; i++) {
            total += shares[i];
        }
        grad_weights_store(place, total);
    }
}
