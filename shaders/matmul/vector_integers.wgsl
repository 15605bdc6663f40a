// The matrix product in integers, for a few tokens at a time: a batch of answers, or one expert's share of a prompt.
// As in vector.wgsl, a team of LANES invocations shares {{ rows }} rows of each weight, and lane i takes runs i, i + LANES
// and so on. A run is decoded once for all the tokens. Those past the tile's end are skipped, so padding costs nothing.
{% set pieces = 3 if activations == "int8" else 5 %}

const WORKGROUP_SIZE = {{ size }}u;
const LANES = {{ lanes }}u;
const TEAMS = WORKGROUP_SIZE / LANES;
const ROWS = {{ rows }}u;
const GROUP_ROWS = TEAMS * ROWS;
const TOKENS = {{ tokens }}u;
const SPAN = {{ span }}u;
const PIECES = {{ pieces }}u;
const PITCH = SPAN + 1u;  // the spare place spreads the tokens over the banks
const ROUND_TOKENS = 4u;  // whose sums are exchanged at a time

// The activations of SPAN runs, indexed [piece][token][run]. After the last of them, the sums that a team exchanges.
var<workgroup> stage: array<vec4u, max(PIECES * TOKENS * PITCH, ROUND_TOKENS * WORKGROUP_SIZE)>;

fn staged(piece: u32, token: u32, run: u32) -> vec4u {
    return stage[(piece * TOKENS + token) * PITCH + run];
}

// An invocation copies all the pieces of one token's run.
fn stage_activations(tile: Tile, first_run: u32, runs: u32, local: u32) {
    for (var first = 0u; first < TOKENS * runs; first += WORKGROUP_SIZE) {
        let token = (first + local) % TOKENS;
        let run = (first + local) / TOKENS;
        if run < runs && tile.token + token < tile.end_token {
            let at = (first_run + run) * PIECES * params.tokens + tile.token + token;
{%- for piece in range(pieces) %}
            let piece{{ piece }} = input_quad(at + {{ piece }}u * params.tokens);
{%- endfor %}
{%- for piece in range(pieces) %}
            stage[({{ piece }}u * TOKENS + token) * PITCH + run] = piece{{ piece }};
{%- endfor %}
        }
    }
}

// An invocation adds up the lanes' shares of one result. In an FFN a share has the gate's rows and then the up rows.
fn finish_round(tile: Tile, first_token: u32, local: u32) {
    for (var first = 0u; first < ROUND_TOKENS * GROUP_ROWS; first += WORKGROUP_SIZE) {
        let token = (first + local) / GROUP_ROWS;
        let row = (first + local) % GROUP_ROWS;
        if token < ROUND_TOKENS && first_token + token < tile.end_token && tile.row + row < tile.end_row {
            var sums = vec2f();
            for (var lane = 0u; lane < LANES; lane++) {
                let at = token * WORKGROUP_SIZE + lane * TEAMS + row / ROWS;
                sums += bitcast<vec2f>(vec2u(stage[at][row % ROWS], stage[at][(row % ROWS + ROWS) % 4u]));
            }
            finish(first_token + token, tile.column + tile.row + row, sums, 0.0);
        }
    }
}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
    let lane = local % LANES;
    let team = local / LANES;
    let tokens = min(TOKENS, tile.end_token - tile.token);
    {%- for r in range(rows) %}
    let row{{ r }} = min(tile.row + team * ROWS + {{ r }}u, tile.end_row - 1u);
    {%- endfor %}
    {%- for t in range(tokens) %}
    var sums{{ t }} = vec4f();
    {%- endfor %}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += SPAN) {
        let count = min(SPAN, runs - first_run);
        workgroupBarrier();
        stage_activations(tile, first_run, count, local);
        workgroupBarrier();
        for (var run = lane; run < count; run += LANES) {
    {%- for w in weights %}{% for r in range(rows) %}
            let {{ w }}_row{{ r }} = {{ w }}_integers({{ w }}_load(row{{ r }}, first_run + run));
    {%- endfor %}{% endfor %}
    {%- for t in range(tokens) %}
            if {{ "%du < tokens" % t if t else "true" }} {
                let x = input_run({% for piece in range(pieces) %}staged({{ piece }}u, {{ t }}u, run), {% endfor %});
        {%- for w in weights %}{% for r in range(rows) %}
                {%- set sum = "sums" ~ t ~ "." ~ "xyzw"[weights.index(w) * rows + r] %}
                {{ sum }} = {{ w }}_add_run({{ w }}_row{{ r }}, x, {{ sum }});
        {%- endfor %}{% endfor %}
            }
    {%- endfor %}
        }
    }

    // The sums move down after each round, so the loop needs no array.
    for (var done = 0u; done < tokens; done += ROUND_TOKENS) {
        workgroupBarrier();
    {%- for t in range(4) %}
        stage[{{ t }}u * WORKGROUP_SIZE + lane * TEAMS + team] = bitcast<vec4u>(sums{{ t }});
    {%- endfor %}
        workgroupBarrier();
        finish_round(tile, tile.token + done, local);
    {%- for t in range(4, tokens) %}
        sums{{ t - 4 }} = sums{{ t }};
    {%- endfor %}
    }
}
{% endfor %}
{% include "matmul/integers.wgsl" %}
{% include "matmul/epilogue.wgsl" %}
{% include "matmul/entry.wgsl" %}
