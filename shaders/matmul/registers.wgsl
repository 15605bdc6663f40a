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

{# sum += dot(a, b) in four operations, where `dot` takes five or more. #}
{% macro add_dot(sum, a, b) -%}
{{ sum }} = fma({{ a }}.w, {{ b }}.w, fma({{ a }}.z, {{ b }}.z, fma({{ a }}.y, {{ b }}.y, fma({{ a }}.x, {{ b }}.x, {{ sum }}))));
{%- endmacro %}

{# Quad `quad` of the run for token `t`, times the norm's weight. #}
{% macro load_input(name, t, quad) %}
        let raw_{{ name }} = input_at(token{{ t }}, run * 8u + {{ quad }});
        let {{ name }} = raw_{{ name }} * norm_at(run * 8u + {{ quad }});
    {%- if norm_weight and not inv_rms %}
        squares{{ t }} += dot(raw_{{ name }}, raw_{{ name }});
    {%- endif %}
{%- endmacro %}

{# With `rolled`, the quads are a loop. With `shuffled`, eight neighbouring invocations are on the same run: each loads one
   quad of the activations and passes it to the others, so `squares` is an eighth of the sum. #}
{% macro multiply(weights, rolled=false, shuffled=false) -%}
{%- for t in range(tokens) if shuffled %}
    {{- load_input("own" ~ t, t, "local % 8u") }}
{%- endfor %}
{%- if tokens == 1 %}
    {#- Scales are applied to the sums, twice a run, and not to each weight. #}
    {%- for q in range(8) %}
        {%- if shuffled %}
        let x{{ q }} = subgroupShuffle(own0, {{ q }}u);
        {%- else %}
        {{- load_input("x" ~ q, 0, q ~ "u") }}
        {%- endif %}
    {%- endfor %}
        let x_sums = vec2f(dot(x0 + x1 + x2 + x3, vec4f(1.0)), dot(x4 + x5 + x6 + x7, vec4f(1.0)));
    {%- for w in weights %}{% for r in range(rows) %}
        {
            let packed = {{ w }}_run(row{{ r }}, run, {{ w }}_block{{ r }});
            var halves = vec2f();
        {%- for q in range(8) %}
            let quants{{ q }} = {{ w }}_quants(packed, {{ q }}u);
            {{ add_dot("halves." ~ "xy"[q // 4], "quants" ~ q, "x" ~ q) }}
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
    {%- for q in range(1 if rolled else 8) %}
        {{ "for (var quad = 0u; quad < 8u; quad++) {" if rolled else "{ let quad = " ~ q ~ "u;" }}
        {%- for w in weights %}{% for r in range(rows) %}
            let {{ w }}_values{{ r }} = {{ w }}_values({{ w }}_run{{ r }}, {{ w }}_scales{{ r }}, quad);
        {%- endfor %}{% endfor %}
        {%- for t in range(tokens) %}
            {%- if shuffled %}
            let x{{ t }} = subgroupShuffle(own{{ t }}, quad);
            {%- else %}
            {{- load_input("x" ~ t, t, "quad") | indent(4) }}
            {%- endif %}
            {%- for w in weights %}{% for r in range(rows) %}
            {{ add_dot(w ~ "_sum" ~ r ~ "_" ~ t, w ~ "_values" ~ r, "x" ~ t) }}
            {%- endfor %}{% endfor %}
        {%- endfor %}
        }
    {%- endfor %}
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
