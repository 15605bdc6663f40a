{# What the software and vector schedules share: the sums of `rows` rows of each weight and `tokens` tokens, as named
   scalars, since an array that is indexed in a loop ends up in memory. Rows and tokens past the end repeat the last
   one, and are dropped when the sums are stored. #}

{% macro prelude() -%}
const TOKENS = {{ tokens }}u;

// sum + dot(a, b) in four operations, where `dot` takes five or more.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
{%- endmacro %}

{% macro declare(weights, first_row) -%}
{%- for r in range(rows) %}
    let row{{ r }} = min({{ first_row }} + {{ r }}u, tile.end_row - 1u);
{%- endfor %}
{%- for t in range(tokens) %}
    let token{{ t }} = min(tile.token + {{ t }}u, tile.end_token - 1u){{ " / params.input_share" if routes and tokens == 1 }};
    var squares{{ t }} = 0.0;
    {%- for w in weights %}{% for r in range(rows) %}
    var {{ w }}_sum{{ r }}_{{ t }} = 0.0;
    {%- endfor %}{% endfor %}
{%- endfor %}
{%- endmacro %}

{# Move each token's sums down a place. A loop that stores token 0's then needs neither an array nor, for every token,
   a copy of the epilogue. #}
{% macro next_token(weights) -%}
{%- for t in range(1, tokens) %}
        squares{{ t - 1 }} = squares{{ t }};
    {%- for w in weights %}{% for r in range(rows) %}
        {{ w }}_sum{{ r }}_{{ t - 1 }} = {{ w }}_sum{{ r }}_{{ t }};
    {%- endfor %}{% endfor %}
{%- endfor %}
{%- endmacro %}
