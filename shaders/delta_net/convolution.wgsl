// A causal convolution of each channel over time, then SiLU. An invocation is one channel of one sequence. The state
// is its last inputs; a sequence that starts at position 0 has none.
{{- use("lib/sequences.wgsl", "lib/activations.wgsl") }}
{% set earlier = range(taps - 1) %}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let channel = index % params.channels;
    if index / params.channels >= params.sequence_count {
        return;
    }
    let sequence = sequence_of(index / params.channels);
    let unit = sequence.state * params.channels + channel - params.first_unit;
    if sequence.tokens == 0u || unit >= params.units {
        return;
    }
{%- for i in earlier %}
    var input{{ i }} = select(0.0, state_load(unit * {{ taps - 1 }}u + {{ i }}u), sequence.first_position > 0u);
{%- endfor %}
{%- for i in range(taps) %}
    let weight{{ i }} = weights_load(channel * {{ taps }}u + {{ i }}u);
{%- endfor %}
    // Several tokens' inputs are loaded together, since nothing else hides the wait for them.
    let end = sequence.first_token + sequence.tokens;
    for (var first = sequence.first_token; first < end; first += {{ loads }}u) {
{%- for n in range(loads) %}
        var loaded{{ n }} = projections_load(min(first + {{ n }}u, end - 1u) * params.stride + channel);
{%- endfor %}
        for (var token = first; token < min(first + {{ loads }}u, end); token++) {
            let input{{ taps - 1 }} = loaded0;
            var sum = 0.0;
{%- for i in range(taps) %}
            sum += input{{ i }} * weight{{ i }};
{%- endfor %}
            output_store(token * params.channels + channel, silu(sum));
{%- for i in earlier %}
            input{{ i }} = input{{ i + 1 }};
{%- endfor %}
{%- for n in range(1, loads) %}
            loaded{{ n - 1 }} = loaded{{ n }};
{%- endfor %}
        }
    }
{%- for i in earlier %}
    state_store(unit * {{ taps - 1 }}u + {{ i }}u, input{{ i }});
{%- endfor %}
}
