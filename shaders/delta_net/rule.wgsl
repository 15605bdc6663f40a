// The gated delta rule (Yang et al., "Gated Delta Networks"). For each token, with q and k of length 1:
//   S ← decay · S;  S ← S + k · β(v − Sᵀk)ᵀ;  output = Sᵀq / √(key size)
// The columns of S do not interact, so LANES invocations keep one of them in registers for all of a step's tokens.
{{- use("lib/sequences.wgsl", "lib/activations.wgsl") }}
{% set quads = range((key_size // 4 + lanes - 1) // lanes) %}

const KEY_QUADS = {{ key_size // 4 }}u;
const LANES = {{ lanes }}u;
const COLUMNS = 32u;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

// A lane has every LANES-th quad, and zeros past the end.
fn head_quad(first: u32, quad: u32) -> vec4f {
    return select(vec4f(), mixed_quad(first + min(quad, KEY_QUADS - 1u)), quad < KEY_QUADS);
}
{%- if lanes > 1 %}

var<workgroup> shared_sequence: Sequence;
var<workgroup> shares: array<vec2f, COLUMNS * LANES>;

fn column_sum(own: vec2f, local: u32) -> vec2f {
    workgroupBarrier();
    shares[local] = own;
    workgroupBarrier();
    var sum = vec2f();
    for (var lane = 0u; lane < LANES; lane++) {
        sum += shares[lane * COLUMNS + local % COLUMNS];
    }
    return sum;
}
{%- else %}

fn column_sum(own: vec2f, local: u32) -> vec2f {
    return own;
}
{%- endif %}

@compute @workgroup_size(COLUMNS * LANES)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let tiles = (params.value_size + COLUMNS - 1u) / COLUMNS;
    let index = group_index(workgroup) / tiles / params.value_heads;
    if index >= params.sequence_count {
        return;
    }
{%- if lanes > 1 %}
    if local == 0u {
        shared_sequence = sequence_of(index);
    }
    let sequence = workgroupUniformLoad(&shared_sequence);
{%- else %}
    let sequence = sequence_of(index);
{%- endif %}
    let head = group_index(workgroup) / tiles % params.value_heads;
    let unit = sequence.state * params.value_heads + head - params.first_unit;
    let tokens = select(0u, sequence.tokens, unit < params.units);
    let lane = local / COLUMNS;
    let wanted = group_index(workgroup) % tiles * COLUMNS + local % COLUMNS;
    let column = min(wanted, params.value_size - 1u);
    let key_head = {{ "head % params.key_heads" if tiled_heads else "head / (params.value_heads / params.key_heads)" }};
    let stored = min(unit, params.units - 1u) * KEY_QUADS * params.value_size + column;
{%- for i in quads %}
    let quad{{ i }} = {{ i }}u * LANES + lane;
    let earlier{{ i }} = state_quad(stored + min(quad{{ i }}, KEY_QUADS - 1u) * params.value_size);
    var s{{ i }} = select(vec4f(), earlier{{ i }}, sequence.first_position > 0u && quad{{ i }} < KEY_QUADS);
{%- endfor %}

    for (var token = sequence.first_token; token < sequence.first_token + tokens; token++) {
        // After the channels, a row of projections has each head's β and then each head's step size.
        let gates = token * params.stride + params.channels + head;
        let beta = sigmoid(projections_load(gates));
        let step = softplus(projections_load(gates + params.value_heads) + rates_load(params.value_heads + head));
        let decay = exp(rates_load(head) * step);
        let query = token * params.channels / 4u + key_head * KEY_QUADS;
        let key = query + params.key_heads * KEY_QUADS;
        let value = mixed_load(token * params.channels + 8u * params.key_heads * KEY_QUADS + head * params.value_size + column);

        var recalled = vec2f();  // Sᵀk, and the square of k's length
{%- for i in quads %}
        let k{{ i }} = head_quad(key, quad{{ i }});
        recalled += k{{ i }} * mat2x4f(s{{ i }}, k{{ i }});
{%- endfor %}
        recalled = column_sum(recalled, local);
        let key_factor = inverseSqrt(recalled.y + 1e-6);
        let delta = beta * (value - decay * recalled.x * key_factor) * key_factor;
        var read = vec2f();
{%- for i in quads %}
        s{{ i }} = s{{ i }} * decay + k{{ i }} * delta;
        let q{{ i }} = head_quad(query, quad{{ i }});
        read += q{{ i }} * mat2x4f(s{{ i }}, q{{ i }});
{%- endfor %}
        read = column_sum(read, local);
        if wanted == column && lane == 0u {
            let result = read.x * inverseSqrt((read.y + 1e-6) * {{ key_size }}.0);
            output_store((token * params.value_heads + head) * params.value_size + column, result);
        }
    }
{%- for i in quads %}
    if tokens > 0u && wanted == column && quad{{ i }} < KEY_QUADS {
        state_store_quad(stored + quad{{ i }} * params.value_size, s{{ i }});
    }
{%- endfor %}
}
