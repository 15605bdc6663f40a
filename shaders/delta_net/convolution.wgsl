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
    for (var token = sequence.first_token; token < sequence.first_token + sequence.tokens; token++) {
        let input{{ taps - 1 }} = projections_load(token * params.stride + channel);
        var sum = 0.0;
{%- for i in range(taps) %}
        sum += input{{ i }} * weights_load(channel * {{ taps }}u + {{ i }}u);
{%- endfor %}
        output_store(token * params.channels + channel, silu(sum));
{%- for i in earlier %}
        input{{ i }} = input{{ i + 1 }};
{%- endfor %}
    }
{%- for i in earlier %}
    state_store(unit * {{ taps - 1 }}u + {{ i }}u, input{{ i }});
{%- endfor %}
}
