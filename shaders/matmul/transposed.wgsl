// input · weight for software adapters. The sum runs down the rows of a packed weight, which has whole runs of columns
// and a multiple of eight rows.
// A workgroup has one run of the weight's columns, and each invocation some tokens. Each invocation decodes one of eight
// rows and passes it to the others, so a weight is decoded once for all the workgroup's tokens.
{% set tokens = 2 %}
// The sum takes `rows` rows of the weight from `top_row`, for up to 16 tokens from `group_token`.
fn multiply(top_row: u32, rows: u32, run: u32, group_token: u32, end_token: u32, local: u32) {
    let columns = params.weight_columns;
    let first_token = group_token + local * {{ tokens }}u;
{%- for t in range(tokens) %}
    let start{{ t }} = min(first_token + {{ t }}u, end_token - 1u) * params.token_stride;
    {%- for q in range(8) %}
    var sums{{ t }}_{{ q }} = vec4f();
    {%- endfor %}
{%- endfor %}

    for (var first_row = 0u; first_row < rows; first_row += 8u) {
        let packed = weight_load(top_row + first_row + local, run);
        let scales = weight_scales(packed);
{%- for q in range(8) %}
        let own{{ q }} = weight_values(packed, scales, {{ q }}u);
{%- endfor %}
        for (var lane = 0u; lane < 8u; lane += 4u) {
{%- for t in range(tokens) %}
            let x{{ t }} = input_quad((start{{ t }} + first_row + lane) / 4u);
{%- endfor %}
{%- for q in range(8) %}
    {%- for i in range(4) %}
            let values{{ q }}_{{ i }} = subgroupShuffle(own{{ q }}, lane + {{ i }}u);
    {%- endfor %}
    {%- for t in range(tokens) %}
        {%- for i in range(4) %}
            sums{{ t }}_{{ q }} = fma(values{{ q }}_{{ i }}, vec4f(x{{ t }}[{{ i }}]), sums{{ t }}_{{ q }});
        {%- endfor %}
    {%- endfor %}
{%- endfor %}
        }
    }

    for (var token = first_token; token < min(first_token + {{ tokens }}u, end_token); token++) {
{%- for q in range(8) %}
        {
            let at = token * (columns / 4u) + 8u * run + {{ q }}u;
            output_store_quad(at, sums0_{{ q }}{{ " + output_quad(at)" if accumulate }});
        }
    {%- for t in range(1, tokens) %}
        sums{{ t - 1 }}_{{ q }} = sums{{ t }}_{{ q }};
    {%- endfor %}
{%- endfor %}
    }
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let runs = params.weight_columns / 32u;
    let run = group_index(workgroup) % runs;
    let tile = group_index(workgroup) / runs;
{%- if routes %}
    // The weight is a stack of experts. A route is an expert, and the first and the end of the tokens that go to it.
    let route = routes_quad(min(tile, params.route_count - 1u));
    let expert = route.x - params.first_expert;
    let rows = params.weight_rows / params.experts;
    if tile < params.route_count && expert < params.experts && route.y < route.z {
        multiply(expert * rows, rows, run, route.y, route.z, local);
    }
{%- else %}
    multiply(0u, params.weight_rows, run, tile * {{ 8 * tokens }}u, params.tokens, local);
{%- endif %}
}
