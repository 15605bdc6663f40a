// The first few values of each block of a row in the sort's order, without sorting the block. A workgroup takes a block.
// Each lane finds its own best value. Of those, the one with the rank `kept` is a bar that all the wanted values reach, and
// few others do. Those that reach it are listed, and each then counts the entries that precede it.
{{- use("lib/order.wgsl") }}

const SIZE = 256u;
const CAPACITY = {{ capacity }}u;  // Only `kept` lanes have entries that reach the bar, and the host sizes a block to fit.
const NO_ENTRY = vec2u(0u, 0xffffffffu);

// An entry is a key and its column. No two are equal, so the order in which they are listed does not matter.
var<workgroup> entries: array<vec2u, CAPACITY>;
var<workgroup> listed: atomic<u32>;
var<workgroup> bar: vec2u;

fn precedes(a: vec2u, b: vec2u) -> bool {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}

fn entry_at(row_start: u32, column: u32, end: u32) -> vec2u {
    return select(NO_ENTRY, vec2u(key_of(values_load(row_start + min(column, end - 1u))), column), column < end);
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let blocks = (params.length + params.block - 1u) / params.block;
    let row = group_index(workgroup) / blocks;
    let block = group_index(workgroup) % blocks;
    if row >= params.rows {
        return;
    }
    let row_start = row * params.length;
    let first = block * params.block + local;
    let end = min((block + 1u) * params.block, params.length);

    var best = NO_ENTRY;
    for (var column = first; column < end; column += 8u * SIZE) {
    {%- for n in range(8) %}
        let entry{{ n }} = entry_at(row_start, column + {{ n }}u * SIZE, end);
        best = select(best, entry{{ n }}, precedes(entry{{ n }}, best));
    {%- endfor %}
    }
    entries[local] = best;
    if local == 0u {
        atomicStore(&listed, 0u);
        bar = NO_ENTRY;
    }
    workgroupBarrier();
    var rank = 0u;
    for (var lane = 0u; lane < SIZE; lane += 8u) {
    {%- for n in range(8) %}
        rank += u32(precedes(entries[lane + {{ n }}u], best));
    {%- endfor %}
    }
    if rank + 1u == params.kept && first < end {
        bar = best;
    }
    workgroupBarrier();

    let least = bar;
    for (var column = first; column < end && rank < params.kept; column += 8u * SIZE) {
    {%- for n in range(8) %}
        let entry{{ n }} = entry_at(row_start, column + {{ n }}u * SIZE, end);
    {%- endfor %}
    {%- for n in range(8) %}
        if entry{{ n }}.y < end && !precedes(least, entry{{ n }}) {
            entries[atomicAdd(&listed, 1u)] = entry{{ n }};
        }
    {%- endfor %}
    }
    workgroupBarrier();

    let count = atomicLoad(&listed);
    for (var own = local; own < count; own += SIZE) {
        let entry = entries[own];
        var place = 0u;
        for (var other = 0u; other < count; other++) {
            place += u32(precedes(entries[other], entry));
        }
        if place < params.kept {
            let at = row * params.sorted_length + block * params.kept + place;
            sorted_values_store(at, values_load(row_start + entry.y));
            sorted_indices_store(at, {{ "indices_load(row_start + entry.y)" if indices else "i32(entry.y)" }});
        }
    }
}
