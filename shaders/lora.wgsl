// What a LoRA adds to a product, for a few tokens: b · (a · norm(input)) + bias, in one dispatch.
// A workgroup has one token and a share of the outputs. Each works out a · norm(input) for itself, which is little.
// An invocation takes a bundle of outputs at a time: the even or the odd four of eight, since gate and up rows alternate.
override WORKGROUP_SIZE: u32 = 256u;
override LANES: u32 = WORKGROUP_SIZE;
{{ use("lib/reduce.wgsl") }}

var<workgroup> low: array<vec4f, 64>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let shares = (params.bundles + params.share - 1u) / params.share;
    let token = min(group_index(workgroup) / shares, params.tokens - 1u);
    let quads = params.columns / 4u;
    var squares = vec4f();
    for (var ranks = 0u; ranks < params.rank / 4u; ranks++) {
        var sums = vec4f();
        squares = vec4f();
        for (var quad = local; quad < quads; quad += WORKGROUP_SIZE) {
            let raw = input_quad(token * quads + quad);
            let x = raw{{ " * norm_weight_quad(quad)" if norm_weight }};
            let at = 4u * ranks * quads + quad;
            sums += x * mat4x4f(a_quad(at), a_quad(at + quads), a_quad(at + 2u * quads), a_quad(at + 3u * quads));
            squares += raw * raw;
        }
        let total = team_sum(sums, local);
        if local == 0u {
            low[ranks] = total;
        }
    }
{%- if norm_weight %}
    let factor = inverseSqrt(dot(team_sum(squares, local), vec4f(1.0)) / f32(params.columns) + params.eps);
{%- else %}
    let factor = 1.0;
    workgroupBarrier();
{%- endif %}

    let first = group_index(workgroup) % shares * params.share;
    let end = min(first + params.share, params.bundles);
    let row_count = params.rows;
    let rank_quads = params.rank / 4u;
    for (var bundle = first + local; bundle < end; bundle += WORKGROUP_SIZE) {
        let rows = bundle / 2u * 8u + bundle % 2u + vec4u(0u, 2u, 4u, 6u);
        let own = reach_load(bundle);  // the rest of these rows of b is zeros
        var sums = vec4f();
        for (var ranks = own & 0xffffu; ranks < (own >> 16u); ranks++) {
            let at = min(rows, vec4u(row_count - 1u)) * rank_quads + ranks;
            sums += low[ranks] * mat4x4f(b_quad(at.x), b_quad(at.y), b_quad(at.z), b_quad(at.w));
        }
{%- for i in "xyzw" %}
        if rows.{{ i }} < row_count {
            output_store(token * row_count + rows.{{ i }}, sums.{{ i }} * factor{{ " + bias_load(rows." ~ i ~ ")" if bias }});
        }
{%- endfor %}
    }
}
