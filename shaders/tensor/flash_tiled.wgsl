// Attention and its gradients on a GPU, for heads of up to 128 values. The steps are those of flash_attention.wgsl, but
// every vector is first copied to workgroup memory, where all the teams read it.
// With few queries, several workgroups share their keys, and flash_merge.wgsl joins the results.
{% import "tensor/flash_common.wgsl" as common with context %}
{{ common.prelude() }}
{{- use("lib/blocks.wgsl") }}
{#- The gradients of the keys have twice the sums, and so fewer registers for copying. #}
{% set chunk = 4 if kind == "grad_keys" else lanes // 2 %}
const WORKGROUP_SIZE = 256u;
const LANES = {{ lanes }}u;
const ROWS = 4u * WORKGROUP_SIZE / LANES;
const STEP = 4u * LANES;  // the columns that are scored at a time
const CHUNK = {{ chunk }}u;  // the quads of each vector that are multiplied at a time
const ROW_TILE = Staging(0u, ROWS, CHUNK);
const COLUMN_TILE = Staging(ROWS * CHUNK, STEP, CHUNK);

// The two tiles, or a quad of each of a step's columns for each lane.
var<workgroup> stage: array<vec4f, 4u * WORKGROUP_SIZE>;
// What the lanes of a team tell one another. Each vector has a value for each of the team's rows.
var<workgroup> exchange: array<vec4f, 4u * WORKGROUP_SIZE>;

fn staged_rows(quad: u32, team: u32) -> mat4x4f {
    return mat4x4f({% for part in range(4) %}stage[staged_at(ROW_TILE, quad, team, {{ part }}u)], {% endfor %});
}

// What one step of the loop over the columns works on.
struct Step {
    row: u32,     // the workgroup's first
    column: u32,  // likewise
    seen: vec2u,  // the quads of the step's columns, from x up to y, that this invocation's team can see
}

{%- macro multiply(of_queries, of_keys, quads, name) %}
{%- set left, right = (of_keys, of_queries) if kind == "grad_keys" else (of_queries, of_keys) %}
{%- set copies = [(left, "ROW_TILE", "row", 4 * chunk // lanes), (right, "COLUMN_TILE", "column", (4 * lanes * chunk + 255) // 256)] %}
// For each of a lane's four columns, its dot products with the team's rows.
fn {{ name }}(step: Step, local: u32) -> mat4x4f {
    var products = mat4x4f();
    for (var first = 0u; first < params.{{ quads }}; first += CHUNK) {
    {%- for vectors, tile, side, turns in copies %}{% for turn in range(turns) %}
        {%- set copy = side ~ turn %}
        let {{ copy }} = copy_along_depth({{ tile }}, local + {{ turn }}u * WORKGROUP_SIZE);
        let {{ copy }}_at = {{ vectors }}_batch(batch) + min(step.{{ side }} + {{ copy }}.side, params.{{ side }}s - 1u) * params.{{ vectors }}_{{ side }}s;
        let {{ copy }}_values = {{ vectors }}_quad({{ copy }}_at / 4u + min(first + {{ copy }}.depth / 4u, params.{{ quads }} - 1u));
    {%- endfor %}{% endfor %}
        workgroupBarrier();
    {%- for _, _, side, turns in copies %}{% for turn in range(turns) %}
        stage[{{ side }}{{ turn }}.at] = {{ side }}{{ turn }}_values;
    {%- endfor %}{% endfor %}
        workgroupBarrier();
        if step.seen.x < step.seen.y {
            for (var quad = 0u; quad < min(CHUNK, params.{{ quads }} - first); quad++) {
                let by_depth = transpose(staged_rows(quad, local / LANES));
    {%- for part in range(4) %}
                products[{{ part }}] = multiply_add(by_depth, stage[staged_at(COLUMN_TILE, quad, local % LANES, {{ part }}u)], products[{{ part }}]);
    {%- endfor %}
            }
        }
    }
    return products;
}
{%- endmacro %}

{{ multiply("q", "k", "key_quads", "score_products") }}
{% if kind != "output" %}{{ multiply("grad_output", "v", "value_quads", "grad_products") }}{% endif %}

fn bounded_score(product: vec4f, column: u32) -> vec4f {
    return select(vec4f(-infinity()), score(product, min(column, params.columns - 1u)), column < params.columns);
}

// Where the weights of one of the four columns of a lane of this invocation's team are kept.
fn weight_at(local: u32, lane: u32, part: u32) -> u32 {
    return local / LANES * STEP + lane + part * LANES;
}

// Pass the weights of a lane's four columns to its team.
fn share_weights(weights: mat4x4f, local: u32) {
    workgroupBarrier();
{%- for part in range(4) %}
    exchange[weight_at(local, local % LANES, {{ part }}u)] = weights[{{ part }}];
{%- endfor %}
}

{% for _, vectors, _, quads, _ in common.sums %}
// Add one quad of each of the step's columns, times the weights that were shared, to the sums of the team's rows.
fn add_{{ vectors }}(earlier: mat4x4f, quad: u32, step: Step, local: u32) -> mat4x4f {
    let start = {{ vectors }}_batch(batch) + 4u * min(quad, params.{{ quads }} - 1u);
    {%- for turn in range(lanes * lanes // 64) %}
    let column{{ turn }} = step.column + (local + {{ turn }}u * WORKGROUP_SIZE) / LANES;
    let values{{ turn }} = {{ vectors }}_quad((start + min(column{{ turn }}, params.columns - 1u) * params.{{ vectors }}_columns) / 4u);
    {%- endfor %}
    workgroupBarrier();
    {%- for turn in range(lanes * lanes // 64) %}
    stage[local + {{ turn }}u * WORKGROUP_SIZE] = select(vec4f(), values{{ turn }}, column{{ turn }} < params.columns);
    {%- endfor %}
    workgroupBarrier();
    var sums = earlier;
    for (var other = step.seen.x; other < step.seen.y; other++) {
    {%- for part in range(4) %}
        sums = add_outer(sums, stage[other * STEP + local % LANES + {{ part }}u * LANES], exchange[weight_at(local, other, {{ part }}u)]);
    {%- endfor %}
    }
    return sums;
}
{% endfor %}

{%- if kind == "output" %}
{%- for name, combined in [("max", "max(result, exchange[at])"), ("sum", "result + exchange[at]")] %}
fn team_{{ name }}(own: vec4f, local: u32) -> vec4f {
    workgroupBarrier();
    exchange[local] = own;
    workgroupBarrier();
    let first = local - local % LANES;
    var result = exchange[first];
    for (var lane = 1u; lane < LANES; lane++) {
        let at = first + lane;
        result = {{ combined }};
    }
    return result;
}
{% endfor %}
{%- else %}
// For each row: its query's largest score, 1 over its sum of exponentials, and its mean gradient.
fn statistics_of(column: u32) -> mat3x4f {
    {%- if kind == "grad_keys" %}
    let at = statistics_batch(batch) + min(column, params.columns - 1u) * params.statistics_columns;
    return mat3x4f(vec4f(statistics_load(at)), reciprocal(vec4f(statistics_load(at + 1u))), vec4f(statistics_load(at + 2u)));
    {%- else %}
    let at = statistics_at(vec4u());
    return mat3x4f({{ common.gather("statistics", "at") }}, reciprocal({{ common.gather("statistics", "(at + 1u)") }}), {{ common.gather("statistics", "(at + 2u)") }});
    {%- endif %}
}
{%- endif %}

fn attend(tile_row: u32, split: u32, splits: u32, local: u32) {
    let lane = local % LANES;
    let first_row = tile_row + local / LANES * 4u;
    rows = min(first_row + vec4u(0u, 1u, 2u, 3u), vec4u(params.rows - 1u));
    let tile_sees = seen_by(tile_row, ROWS);
    let team_sees = seen_by(first_row, 4u);
    let steps = (max(tile_sees.x, tile_sees.y) - tile_sees.x + STEP - 1u) / STEP;
    let share = tile_sees.x + STEP * (steps * (split + vec2u(0u, 1u)) / splits);
    {{- common.start_sums("LANES", blocks, "split") }}
{%- if kind == "output" %}
    total = select(vec4f(), total, lane == 0u);  // until the end, a lane adds up only its own columns
{%- endif %}

    for (var column = share.x; column < share.y; column += STEP) {
        let seen = clamp(team_sees, vec2u(column), vec2u(column + STEP)) - column;
        let step = Step(tile_row, column, select(vec2u(), (seen + vec2u(0u, 3u)) / 4u, seen.x < seen.y));
        let own = column + 4u * lane;
        var weights = score_products(step, local);
{%- if kind == "output" %}
        var peak = largest;
        if step.seen.x < step.seen.y {
    {%- for part in range(4) %}
            weights[{{ part }}] = bounded_score(weights[{{ part }}], own + {{ part }}u);
            peak = max(peak, weights[{{ part }}]);
    {%- endfor %}
        }
        peak = team_max(peak, local);
        if step.seen.x < step.seen.y {
            let shrink = decay(largest - peak);
            largest = peak;
            total *= shrink;
    {%- for block in range(blocks) %}
            sums{{ block }} = scaled(sums{{ block }}, shrink);
    {%- endfor %}
    {%- for part in range(4) %}
            weights[{{ part }}] = decay(weights[{{ part }}] - largest);
            total += weights[{{ part }}];
    {%- endfor %}
        }
        share_weights(weights, local);
{%- else %}
    {%- for part in range(4) %}
        let known{{ part }} = statistics_of(own + {{ part }}u);
        weights[{{ part }}] = decay(bounded_score(weights[{{ part }}], own + {{ part }}u) - known{{ part }}[0]) * known{{ part }}[1];
    {%- endfor %}
        // The weights wait in workgroup memory, which leaves their registers to the next product.
        share_weights(weights, local);
    {%- for block in range(blocks) if kind == "grad_keys" %}
        value_sums{{ block }} = add_grad_output(value_sums{{ block }}, lane + {{ block }}u * LANES, step, local);
    {%- endfor %}
        var grad_scores = grad_products(step, local);
    {%- for part in range(4) %}
        grad_scores[{{ part }}] -= statistics_of(own + {{ part }}u)[2];
        grad_scores[{{ part }}] *= exchange[weight_at(local, lane, {{ part }}u)] * params.scale;
    {%- endfor %}
        share_weights(grad_scores, local);
{%- endif %}
{%- for block in range(blocks) %}
        sums{{ block }} = add_{{ common.sums[0][1] }}(sums{{ block }}, lane + {{ block }}u * LANES, step, local);
{%- endfor %}
    }
{% if kind == "output" %}
    total = team_sum(total, local);
{%- endif %}
    {{ common.store_sums("LANES", blocks, "split") }}
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let splits = {{ "params.splits" if kind == "output" else "1u" }};
    let index = group_index(workgroup) / splits;
    let tiles = (params.rows + ROWS - 1u) / ROWS;
    let tile_batch = batch_index(index / tiles);
    batch = tile_batch;
    if tile_batch.x < params.batch0 {
        attend(index % tiles * ROWS, group_index(workgroup) % splits, splits, local);
    }
}
