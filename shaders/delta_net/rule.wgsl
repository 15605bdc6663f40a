// The gated delta rule (Yang et al., "Gated Delta Networks"). For each token, with q and k of length 1:
//   S ← decay · S;  S ← S + k · β(v − Sᵀk)ᵀ;  output = Sᵀq / √(key size)
// The columns of S do not interact, so an invocation keeps one of them in registers for all of a step's tokens.
{{- use("lib/positions.wgsl", "lib/activations.wgsl") }}
{% set quads = range(key_size // 4) %}

const KEY_QUADS = {{ key_size // 4 }}u;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

@compute @workgroup_size(32)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let tiles = (params.value_size + 31u) / 32u;
    let column = min(group_index(workgroup) % tiles * 32u + local, params.value_size - 1u);
    let exists = group_index(workgroup) % tiles * 32u + local < params.value_size;
    let head = group_index(workgroup) / tiles % params.value_heads;
    let first = group_index(workgroup) / tiles / params.value_heads * params.sequence_tokens;
    if first >= params.tokens {
        return;
    }
    let info = token_info(first);
    let unit = info.slot * params.value_heads + head - params.first_unit;
    if unit >= params.units {
        return;
    }
    let key_head = {{ "head % params.key_heads" if tiled_heads else "head / (params.value_heads / params.key_heads)" }};
    let stored = unit * KEY_QUADS * params.value_size + column;
{%- for i in quads %}
    var s{{ i }} = select(vec4f(), state_quad(stored + {{ i }}u * params.value_size), info.position > 0u);
{%- endfor %}

    for (var token = first; token < first + params.sequence_tokens; token++) {
        // After the channels, a row of projections has each head's β and then each head's step size.
        let gates = token * params.stride + params.channels + head;
        let beta = sigmoid(projections_load(gates));
        let step = softplus(projections_load(gates + params.value_heads) + rates_load(params.value_heads + head));
        let decay = exp(rates_load(head) * step);
        let query = token * params.channels / 4u + key_head * KEY_QUADS;
        let key = query + params.key_heads * KEY_QUADS;
        let value = mixed_load(token * params.channels + 8u * params.key_heads * KEY_QUADS + head * params.value_size + column);

        var recalled = vec2f(0.0, 1e-6);  // Sᵀk, and the square of k's length
{%- for i in quads %}
        let k{{ i }} = mixed_quad(key + {{ i }}u);
        recalled += k{{ i }} * mat2x4f(s{{ i }}, k{{ i }});
{%- endfor %}
        let key_factor = inverseSqrt(recalled.y);
        let delta = beta * (value - decay * recalled.x * key_factor) * key_factor;
        var read = vec2f(0.0, 1e-6);
{%- for i in quads %}
        s{{ i }} = s{{ i }} * decay + k{{ i }} * delta;
        let q{{ i }} = mixed_quad(query + {{ i }}u);
        read += q{{ i }} * mat2x4f(s{{ i }}, q{{ i }});
{%- endfor %}
        if exists {
            output_store((token * params.value_heads + head) * params.value_size + column, read.x * inverseSqrt(read.y * {{ key_size }}.0));
        }
    }
    if exists {
{%- for i in quads %}
        state_store_quad(stored + {{ i }}u * params.value_size, s{{ i }});
{%- endfor %}
    }
}
