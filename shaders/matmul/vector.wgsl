// The matrix product for GPUs at small batches, where reading the weights is all of the cost.
// A team of LANES neighbouring invocations shares four rows. Lane i takes runs i, i + LANES and so on, so the team's
// 16-byte loads are contiguous, and a lane's activations serve all its rows from registers.
{% import "matmul/registers.wgsl" as registers with context %}

override WORKGROUP_SIZE: u32 = 128u;
override LANES: u32 = 32u;
override GROUP_ROWS: u32 = WORKGROUP_SIZE / LANES * 4u;
const TOKENS = {{ tokens }}u;

struct Sums {
    first: vec4f,
    second: vec4f,
    squares: f32,
}

var<workgroup> partial_sums: array<Sums, WORKGROUP_SIZE>;

fn add(a: Sums, b: Sums) -> Sums {
    return Sums(a.first + b.first, a.second + b.second, a.squares + b.squares);
}

// The team's total, in its first four lanes: by shuffles as far as a subgroup reaches, then through workgroup memory.
fn team_total(own: Sums, local: u32, subgroup_size: u32) -> Sums {
    var sums = own;
    let reach = min(LANES, subgroup_size);
{%- if subgroups %}
    for (var step = 1u; step < reach; step *= 2u) {
        sums.first += subgroupShuffleXor(sums.first, step);
    {%- if gated %}
        sums.second += subgroupShuffleXor(sums.second, step);
    {%- endif %}
    {%- if norm_weight and not inv_rms %}
        sums.squares += subgroupShuffleXor(sums.squares, step);
    {%- endif %}
    }
{%- endif %}
    if reach < LANES {
        let lane = local % LANES;
        workgroupBarrier();
        partial_sums[local] = sums;
        for (var step = LANES / 2u; step >= reach; step /= 2u) {
            workgroupBarrier();
            if lane < step {
                partial_sums[local] = add(partial_sums[local], partial_sums[local + step]);
            }
        }
        workgroupBarrier();
        sums = partial_sums[local - lane];
    }
    return sums;
}

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile, local: u32) {
    let lane = local % LANES;
    let first_row = tile.row + local / LANES * 4u;
    {{- registers.declare(weights, "first_row") }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += LANES) {
        let run = first_run + lane;
        if run < runs {
            {{- registers.load_blocks(weights, "run") | indent(4) }}
            {{- registers.multiply(weights) | indent(4) }}
        }
    }

    for (var token = tile.token; token < min(tile.token + TOKENS, params.tokens); token++) {
        let total = team_total(Sums(
        {%- for w in (weights[0], weights[-1]) %}
            vec4f({% for r in range(4) %}{{ w }}_sum{{ r }}_0, {% endfor %}),
        {%- endfor %}
            squares0,
        ), local, tile.subgroup_size);
        if lane < 4u && first_row + lane < params.{{ weights[0] }}_rows {
            finish(token, tile.column + first_row + lane, vec2f(total.first[lane], total.second[lane]), total.squares);
        }
        {{- registers.next_token(weights) }}
    }
}
{% endfor %}
{% include "matmul/common.wgsl" %}
