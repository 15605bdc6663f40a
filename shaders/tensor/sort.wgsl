// Sorts each block of a row in workgroup memory, and keeps the start of the result. A block's length is a power of two, and
// short ones share a workgroup. A lane sorts eight entries in registers, and then runs are merged in pairs: a lane finds
// where its eight places of the result start in both runs, and fills them in turn. That is the merge path method.
// With `row_starts` it is a pass of a radix sort. It orders by one digit of the keys, and deals the block out over its row.
{{- use("lib/order.wgsl") }}

const SIZE = 256u;
const ENTRIES = 8u * SIZE;
const DIGITS = 256u;

// An entry is a key and its column.
var<workgroup> entries: array<vec2u, ENTRIES>;

// A lane's entries lie eight apart from the next lane's, and this spreads them over the memory's banks.
fn slot(place: u32) -> u32 {
    return place ^ ((place >> 4u) & 7u);
}

fn block_count() -> u32 {
    return (params.length + params.block - 1u) >> params.block_bits;
}

// The row of one of the workgroup's places, and the first column of its block.
fn origin_of(workgroup: vec3u, place: u32) -> vec2u {
    let block = (group_index(workgroup) * ENTRIES + place) >> params.block_bits;
    let row = block / block_count();
    return vec2u(row, (block - row * block_count()) << params.block_bits);
}

// How many of a merge's first `count` entries come from its first run. Of equal keys, that run's come first.
fn taken_from_first(first: u32, run: u32, count: u32) -> u32 {
    var low = count - min(count, run);
    var high = min(count, run);
    while low < high {
        let middle = (low + high) / 2u;
        let precedes = entries[slot(first + middle)].x >= entries[slot(first + run + count - 1u - middle)].x;
        low = select(low, middle + 1u, precedes);
        high = select(middle, high, precedes);
    }
    return low;
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let own = 8u * local;
    let origin = origin_of(workgroup, own);
    let block = origin.y >> params.block_bits;
    let offset = own & (params.block - 1u);
    let row_start = min(origin.x, params.rows - 1u) * params.length;
    // Past the row's end a key is 0, and the sort is stable, so those entries stay last.
{%- for n in range(8) %}
    let column{{ n }} = origin.y + offset + {{ n }}u;
    let key{{ n }} = key_of(values_load(row_start + min(column{{ n }}, params.length - 1u))){{ " >> params.shift" if row_starts }};
    var entry{{ n }} = vec2u(select(0u, key{{ n }}{{ " % DIGITS" if row_starts }}, column{{ n }} < params.length), column{{ n }});
{%- endfor %}

    // This is an odd-even transposition sort, which is stable.
    for (var turn = 0u; turn < 4u; turn++) {
    {%- for n in [0, 2, 4, 6, 1, 3, 5] %}
        let ahead{{ n }} = select(entry{{ n }}, entry{{ n + 1 }}, entry{{ n + 1 }}.x > entry{{ n }}.x);
        entry{{ n + 1 }} = select(entry{{ n + 1 }}, entry{{ n }}, entry{{ n + 1 }}.x > entry{{ n }}.x);
        entry{{ n }} = ahead{{ n }};
    {%- endfor %}
    }

    for (var run = 8u; run < params.block; run *= 2u) {
        workgroupBarrier();
    {%- for n in range(8) %}
        entries[slot(own + {{ n }}u)] = entry{{ n }};
    {%- endfor %}
        workgroupBarrier();
        let first = own & ~(2u * run - 1u);
        let taken = taken_from_first(first, run, own - first);
        var left = first + taken;
        var right = run + own - taken;
        // The entry after a run's last is read and never taken. After the very last, that is the first.
        var left_entry = entries[slot(left)];
        var right_entry = entries[slot(right % ENTRIES)];
    {%- for n in range(8) %}
        let is_left{{ n }} = right >= first + 2u * run || (left < first + run && left_entry.x >= right_entry.x);
        entry{{ n }} = select(right_entry, left_entry, is_left{{ n }});
        left += u32(is_left{{ n }});
        right += u32(!is_left{{ n }});
        let next{{ n }} = entries[slot(select(right, left, is_left{{ n }}) % ENTRIES)];
        left_entry = select(left_entry, next{{ n }}, is_left{{ n }});
        right_entry = select(next{{ n }}, right_entry, is_left{{ n }});
    {%- endfor %}
    }

    // A key has lost the sign of a zero, so the values are read again.
{%- for n in range(8) %}
    let at{{ n }} = row_start + min(entry{{ n }}.y, params.length - 1u);
    let value{{ n }} = values_load(at{{ n }});
    let index{{ n }} = {{ "indices_load(at%d)" % n if indices else "i32(entry%d.y)" % n }};
{%- endfor %}
{%- for n in range(8) %}
    {%- if row_starts %}
    // Its digit starts at one place in the block, and the block's share of that digit starts at another in the row.
    let digit{{ n }} = (min(origin.x, params.rows - 1u) * DIGITS + DIGITS - 1u - entry{{ n }}.x) * block_count() + block;
    let place{{ n }} = row_starts_load(digit{{ n }}) + offset + {{ n }}u - block_starts_load(digit{{ n }});
    {%- else %}
    let place{{ n }} = block * params.kept + offset + {{ n }}u;
    {%- endif %}
{%- endfor %}
{%- for n in range(8) %}
    if origin.x < params.rows && offset + {{ n }}u < params.kept && column{{ n }} < params.length {
        sorted_values_store(origin.x * params.sorted_length + place{{ n }}, value{{ n }});
        sorted_indices_store(origin.x * params.sorted_length + place{{ n }}, index{{ n }});
    }
{%- endfor %}
}
