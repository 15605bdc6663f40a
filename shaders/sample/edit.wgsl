// Changes single logits. An edit is (row, token, repetition penalty, shift), and no two have the same row and token.
// A shift of minus infinity bans the token.
{{- use("lib/math.wgsl") }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    if index >= params.count {
        return;
    }
    let edit = edits_quad(index);
    let row = edit.x - params.first_row;
    if row < params.rows {
        let at = row * params.vocabulary + edit.y;
        let value = logits_load(at);
        let penalty = bitcast<f32>(edit.z);
        let shift = bitcast<f32>(edit.w);
        if is_finite(value) {
            let penalized = select(value / penalty, value * penalty, value < 0.0);
            logits_store(at, select(-infinity(), penalized + shift, is_finite(shift)));
        }
    }
}
