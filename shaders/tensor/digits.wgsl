// For a pass of a radix sort: how many keys of each block of a row have each digit, as [rows, digits, blocks].
{{- use("lib/order.wgsl") }}

const DIGITS = 256u;
const BLOCK = 8u * DIGITS;

var<workgroup> tallies: array<atomic<u32>, DIGITS>;

@compute @workgroup_size(DIGITS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let blocks = (params.length + BLOCK - 1u) / BLOCK;
    let row = group_index(workgroup) / blocks;
    let block = group_index(workgroup) % blocks;
    if row >= params.rows {
        return;
    }
    atomicStore(&tallies[local], 0u);
    let column = block * BLOCK + local;
{%- for n in range(8) %}
    let key{{ n }} = key_of(values_load(row * params.length + min(column + {{ n }}u * DIGITS, params.length - 1u)));
{%- endfor %}
    workgroupBarrier();
{%- for n in range(8) %}
    atomicAdd(&tallies[(key{{ n }} >> params.shift) % DIGITS], u32(column + {{ n }}u * DIGITS < params.length));
{%- endfor %}
    workgroupBarrier();
    // The largest digit comes first, as the largest key does.
    counts_store((row * DIGITS + DIGITS - 1u - local) * blocks + block, atomicLoad(&tallies[local]));
}
