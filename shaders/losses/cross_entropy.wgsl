// Each row's cross-entropy, from its largest logit and the sum of the exponentials below that. Beside it goes 1 if the row
// counts, so that one sum over the rows gives both parts of the mean.
{{- use("lib/math.wgsl") }}
{{- use("lib/exponentials.wgsl") }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = group_index(workgroup) * 256u + local;
    if row < params.rows {
        let label = labels_load(row);
        let counts = label != params.ignore_index;
        let logit = logits_load(row * params.columns + min(u32(label), params.columns - 1u));
        let loss = select(nan(), logarithm(sums_load(row)) + (largest_load(row) - logit), u32(label) < params.columns);
        terms_store(2u * row, select(0.0, loss, counts));
        terms_store(2u * row + 1u, f32(counts));
    }
}
