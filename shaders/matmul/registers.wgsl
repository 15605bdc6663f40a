{# The inner step of the schedules that keep everything in registers: one run of 32 columns, for `rows` rows of each
   weight and `tokens` tokens. It is unrolled into named scalars, since an array that is indexed in a loop ends up in
   memory. Rows and tokens past the end repeat the last one, and are dropped when the sums are stored. #}

{% macro declare(weights, first_row) -%}
{%- for r in range(rows) %}
    let row{{ r }} = min({{ first_row }} + {{ r }}u, params.{{ weights[0] }}_rows - 1u);
{%- endfor %}
{%- for t in range(tokens) %}
    let token{{ t }} = min(tile.token + {{ t }}u, params.tokens - 1u);
    var squares{{ t }} = 0.0;
    {%- for w in weights %}{% for r in range(rows) %}
    var {{ w }}_sum{{ r }}_{{ t }} = 0.0;
    {%- endfor %}{% endfor %}
{%- endfor %}
{%- endmacro %}

{% macro load_blocks(weights, run) -%}
{%- for w in weights %}{% for r in range(rows) %}
        let {{ w }}_block{{ r }} = {{ w }}_block(row{{ r }}, {{ run }});
{%- endfor %}{% endfor %}
{%- endmacro %}

{# `unrolled` quads go into one turn of a loop. `staged` activations are in workgroup memory. #}
{% macro multiply(weights, unrolled=8, staged=false) -%}
{%- if tokens == 1 %}
    {#- Scales are applied to the sums, twice a run, and not to each weight. #}
    {%- for q in range(8) %}
        let raw{{ q }} = input_at(token0, run * 8u + {{ q }}u);
        let x{{ q }} = raw{{ q }} * norm_at(run * 8u + {{ q }}u);
        squares0 += dot(raw{{ q }}, raw{{ q }});
    {%- endfor %}
        let x_sums = vec2f(dot(x0 + x1 + x2 + x3, vec4f(1.0)), dot(x4 + x5 + x6 + x7, vec4f(1.0)));
    {%- for w in weights %}{% for r in range(rows) %}
        {
            let packed = {{ w }}_run(row{{ r }}, run, {{ w }}_block{{ r }});
            var halves = vec2f();
        {%- for q in range(8) %}
            halves.{{ "xy"[q // 4] }} += dot({{ w }}_quants(packed, {{ q }}u), x{{ q }});
        {%- endfor %}
            {{ w }}_sum{{ r }}_0 += dot({{ w }}_scales(packed), vec4f(halves, x_sums));
        }
    {%- endfor %}{% endfor %}
{%- else %}
    {#- Each weight is decoded once, for all the tokens. #}
    {%- for w in weights %}{% for r in range(rows) %}
        let {{ w }}_run{{ r }} = {{ w }}_run(row{{ r }}, run, {{ w }}_block{{ r }});
        let {{ w }}_scales{{ r }} = {{ w }}_scales({{ w }}_run{{ r }});
    {%- endfor %}{% endfor %}
        {{ "let first_quad = 0u;" if unrolled == 8 else "for (var first_quad = 0u; first_quad < 8u; first_quad += " ~ unrolled ~ "u)" }}
        {
    {%- for q in range(unrolled) %}
            {
                let quad = first_quad + {{ q }}u;
                let norm = norm_at(run * 8u + quad);
        {%- for w in weights %}{% for r in range(rows) %}
                let {{ w }}_values{{ r }} = {{ w }}_values({{ w }}_run{{ r }}, {{ w }}_scales{{ r }}, quad) * norm;
        {%- endfor %}{% endfor %}
        {%- for t in range(tokens) %}
            {%- if staged %}
                let x{{ t }} = staged_input[{{ 64 * t }}u + run % 8u * 8u + quad];
            {%- else %}
                let x{{ t }} = input_at(token{{ t }}, run * 8u + quad);
            {%- endif %}
            {%- if norm_weight and not inv_rms %}
                squares{{ t }} += dot(x{{ t }}, x{{ t }});
            {%- endif %}
            {%- for w in weights %}{% for r in range(rows) %}
                {{ w }}_sum{{ r }}_{{ t }} += dot({{ w }}_values{{ r }}, x{{ t }});
            {%- endfor %}{% endfor %}
        {%- endfor %}
            }
    {%- endfor %}
        }
{%- endif %}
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
