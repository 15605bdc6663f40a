// One step of an optimizer for several parameters. A workgroup takes one tile of one of them.
// The rule's file has `Rule`, `rule_of`, `has_state` and `updated`. kernels/optim/state.py lays out `state`.
// The loop indexes arrays directly: through the accessors a software adapter would load their starts in every turn.
{{- use("optim/" ~ rule ~ ".wgsl") }}

override WORKGROUP_SIZE: u32 = 256u;
const SETTINGS = 8u;
const COLUMNS = 6u;

struct Tile {
    piece: u32,
    first: u32,  // within the piece
    count: u32,
    state0: u32,
    state1: u32,
    steps: u32,
}

fn tile_at(row: u32) -> Tile {
    let places = params.state_start + vec2u(state_load(row + 3u), state_load(row + 4u));
    return Tile(state_load(row), state_load(row + 1u), state_load(row + 2u), places.x, places.y, state_load(row + 5u));
}

fn settings_from(at: u32) -> vec4f {
    return bitcast<vec4f>(vec4u(state_load(at), state_load(at + 1u), state_load(at + 2u), state_load(at + 3u)));
}

// Updates the state of the tile's value i, and gives the new value.
fn stepped(rule: Rule, tile: Tile, i: u32, value: f32, slope: f32) -> f32 {
    var kept = vec2u();
    if has_state(rule) {
    {%- for array in range(arrays) %}
        kept[{{ array }}] = state[tile.state{{ array }} + i];
    {%- endfor %}
    }
    let result = updated(rule, value, slope, bitcast<vec2f>(kept));
    if has_state(rule) {
    {%- for array in range(arrays) %}
        state[tile.state{{ array }} + i] = bitcast<u32>(result[{{ array + 1 }}]);
    {%- endfor %}
    }
    return result.x;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let group = group_index(workgroup);
    let row = SETTINGS + COLUMNS * (params.first_tile + min(group, params.tiles - 1u));
    let tile = tile_at(row);
    let rule = rule_of(settings_from(0u), settings_from(4u), tile.steps + 1u);
    storageBarrier();  // Every invocation has read the count of steps before it changes.

    // `taken` has a bit for each piece from the first on. Those that are set have the slots, in order.
    let bit = 1u << (tile.piece - params.first_piece);
    if group >= params.tiles || (params.taken & bit) == 0u {
        return;
    }
    if local == 0u && has_state(rule) {
        state_store(row + 5u, tile.steps + 1u);
    }
    switch countOneBits(params.taken & (bit - 1u)) {
    {%- for slot in range(slots) %}
        case {{ slot }}u: {
            let first_value = params.values{{ slot }}_start + tile.first;
            let first_grad = {% if packed %}params.offset{{ slot }} + {% endif %}tile.first;
            for (var i = local; i < tile.count; i += WORKGROUP_SIZE) {
                let slope = {{ "grads" if packed else "grad" ~ slot }}_load(first_grad + i);
                values{{ slot }}[first_value + i] = stepped(rule, tile, i, values{{ slot }}[first_value + i], slope);
            }
        }
    {%- endfor %}
        default: {}
    }
}
