// The gated delta rule (Yang et al., "Gated Delta Networks"). For each token, with q and k of length 1:
//   S ← decay · S;  S ← S + k · β(v − Sᵀk)ᵀ;  output = Sᵀq / √(key size)
// The columns of S do not interact, so LANES neighbouring invocations keep one of them in registers for all of a step's
// tokens. The output is worked out from the old S and q · k, so that the lanes add up their shares only once a token.
// What the columns share is first put in workgroup memory, for BATCH tokens at a time.
{{- use("lib/sequences.wgsl", "lib/activations.wgsl") }}
{% set quads = range((key_size // 4 + lanes - 1) // lanes) %}

const KEY_QUADS = {{ key_size // 4 }}u;
const LANES = {{ lanes }}u;
const PADDED_QUADS = {{ quads | length }}u * LANES;
const COLUMNS = 32u;
const SIZE = COLUMNS * LANES;
const BATCH = {{ 8 if key_size <= 128 else 4 }}u;
const TEAM = SIZE / BATCH;  // invocations that stage one token

struct Factors {
    beta: f32,
    decay: f32,
    key: f32,      // 1 / the length of k
    query: f32,    // the same of q, with the output's scale
    overlap: f32,  // q · k, before either factor
}

var<workgroup> shared_sequence: Sequence;
var<workgroup> keys: array<vec4f, BATCH * PADDED_QUADS>;
var<workgroup> queries: array<vec4f, BATCH * PADDED_QUADS>;
var<workgroup> values: array<f32, BATCH * COLUMNS>;
var<workgroup> factors: array<Factors, BATCH>;
var<workgroup> shares: array<vec3f, SIZE>;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

// Zeros past the end.
fn head_quad(first: u32, quad: u32) -> vec4f {
    return select(vec4f(), mixed_quad(first + min(quad, KEY_QUADS - 1u)), quad < KEY_QUADS);
}

// A team takes one token. A team past the end repeats the last.
fn stage(first_token: u32, count: u32, head: u32, first_column: u32, local: u32) {
    let slot = local / TEAM;
    let token = first_token + min(slot, count - 1u);
    let key_head = {{ "head % params.key_heads" if tiled_heads else "head / (params.value_heads / params.key_heads)" }};
    let query = token * params.channels / 4u + key_head * KEY_QUADS;
    let key = query + params.key_heads * KEY_QUADS;
    let value = token * params.channels + 8u * params.key_heads * KEY_QUADS + head * params.value_size;
    // After the channels, a row of projections has each head's β and then each head's step size.
    let gates = token * params.stride + params.channels + head;
    let beta = projections_load(gates);
    let step = projections_load(gates + params.value_heads) + rates_load(params.value_heads + head);

    workgroupBarrier();
    var products = vec3f();
    for (var first = 0u; first < PADDED_QUADS; first += TEAM) {
        let quad = first + local % TEAM;
        let k = head_quad(key, quad);
        let q = head_quad(query, quad);
        products += vec3f(dot(k, k), dot(q, q), dot(q, k));
        if quad < PADDED_QUADS {
            keys[slot * PADDED_QUADS + quad] = k;
            queries[slot * PADDED_QUADS + quad] = q;
        }
    }
    for (var column = local % TEAM; column < COLUMNS; column += TEAM) {
        values[slot * COLUMNS + column] = mixed_load(value + min(first_column + column, params.value_size - 1u));
    }
    shares[local] = products;
    workgroupBarrier();
    if local % TEAM == 0u {
        for (var member = 1u; member < TEAM; member++) {
            products += shares[local + member];
        }
        let inverse_lengths = inverseSqrt((products.xy + 1e-6) * vec2f(1.0, {{ key_size }}.0));
        let decay = exp(rates_load(head) * softplus(step));
        factors[slot] = Factors(sigmoid(beta), decay, inverse_lengths.x, inverse_lengths.y, products.z);
    }
    workgroupBarrier();
}

fn column_sum(own: vec2f, local: u32) -> vec2f {
    var sum = own;
{%- if subgroups %}
    for (var step = 1u; step < LANES; step *= 2u) {
        sum += subgroupShuffleXor(sum, step);
    }
{%- elif lanes > 1 %}
    workgroupBarrier();
    shares[local] = vec3f(own, 0.0);
    workgroupBarrier();
    sum = vec2f();
    for (var lane = 0u; lane < LANES; lane++) {
        sum += shares[local - local % LANES + lane].xy;
    }
{%- endif %}
    return sum;
}

// sums + (a · b, a · c), as one chain of multiply-adds for each.
fn add_dots(sums: vec2f, a: vec4f, b: vec4f, c: vec4f) -> vec2f {
    let pairs = transpose(mat2x4f(b, c));
    return fma(a.ww, pairs[3], fma(a.zz, pairs[2], fma(a.yy, pairs[1], fma(a.xx, pairs[0], sums))));
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let tiles = (params.value_size + COLUMNS - 1u) / COLUMNS;
    let index = group_index(workgroup) / tiles / params.value_heads;
    if index >= params.sequence_count {
        return;
    }
    if local == 0u {
        shared_sequence = sequence_of(index);
    }
    let sequence = workgroupUniformLoad(&shared_sequence);
    let head = group_index(workgroup) / tiles % params.value_heads;
    let unit = sequence.state * params.value_heads + head - params.first_unit;
    let tokens = select(0u, sequence.tokens, unit < params.units);
    let lane = local % LANES;
    let first_column = group_index(workgroup) % tiles * COLUMNS;
    let column = first_column + local / LANES;
    let stored = min(unit, params.units - 1u) * KEY_QUADS * params.value_size + min(column, params.value_size - 1u);
{%- for i in quads %}
    let quad{{ i }} = {{ i }}u * LANES + lane;
    let earlier{{ i }} = state_quad(stored + min(quad{{ i }}, KEY_QUADS - 1u) * params.value_size);
    var s{{ i }} = select(vec4f(), earlier{{ i }}, sequence.first_position > 0u && quad{{ i }} < KEY_QUADS);
{%- endfor %}

    for (var done = 0u; done < tokens; done += BATCH) {
        let count = min(BATCH, tokens - done);
        stage(sequence.first_token + done, count, head, first_column, local);
        for (var slot = 0u; slot < count; slot++) {
            let first_quad = slot * PADDED_QUADS + lane;
            var recalled = vec2f();  // Sᵀk and Sᵀq
{%- for i in quads %}
            let k{{ i }} = keys[first_quad + {{ i }}u * LANES];
            recalled = add_dots(recalled, s{{ i }}, k{{ i }}, queries[first_quad + {{ i }}u * LANES]);
{%- endfor %}
            let own = factors[slot];
            recalled = column_sum(recalled, local) * own.decay;
            let delta = own.beta * (values[slot * COLUMNS + local / LANES] - recalled.x * own.key) * own.key;
{%- for i in quads %}
            s{{ i }} = s{{ i }} * own.decay + k{{ i }} * delta;
{%- endfor %}
            if lane == 0u && column < params.value_size {
                let at = ((sequence.first_token + done + slot) * params.value_heads + head) * params.value_size + column;
                output_store(at, (recalled.y + own.overlap * delta) * own.query);
            }
        }
    }
{%- for i in quads %}
    if tokens > 0u && column < params.value_size && quad{{ i }} < KEY_QUADS {
        state_store_quad(stored + quad{{ i }} * params.value_size, s{{ i }});
    }
{%- endfor %}
}
