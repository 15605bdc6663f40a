// The paged cache. A block has BLOCK positions of one sequence, and a position has a key and then a value for each head.
// Heads are padded with zeros to whole octets of eight dimensions.
// In f16 an octet is one quad. In q8_0 it is two words, and a head ends with the largest magnitude of every 32, as f16.
{{- use("lib/positions.wgsl") }}

const HEAD_SIZE = {{ head_size }}u;
const QUADS = {{ padded_size // 4 }}u;
const OCTETS = {{ padded_size // 8 }}u;
const STORED_SIZE = {{ "OCTETS" if cache_dtype == "f16" else "QUADS + (OCTETS + 7u) / 8u" }};
const ELSEWHERE = 0xffffffffu;

// Where a key starts, or ELSEWHERE if it is in another part of the cache. Its value starts STORED_SIZE later.
fn key_at(table: u32, position: u32, kv_head: u32) -> u32 {
    let block = blocks_load(table + position / BLOCK) - params.first_block;
    let at = ((block * BLOCK + position % BLOCK) * params.kv_heads + kv_head) * 2u * STORED_SIZE;
    return select(ELSEWHERE, at, block < params.block_count);
}

// Loading and unpacking are apart, so that loads in flight take few registers.
fn load_octet(at: u32, octet: u32) -> vec4u {
{%- if cache_dtype == "f16" %}
    return cache_quad(at + octet);
{%- else %}
    let scales = cache_load(at + QUADS + octet / 8u);
    return vec4u(cache_load(at + 2u * octet), cache_load(at + 2u * octet + 1u), scales, octet / 4u % 2u * 16u);
{%- endif %}
}

fn unpacked(words: vec4u) -> mat2x4f {
{%- if cache_dtype == "f16" %}
    return mat2x4f(
        vec4f(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4f(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
{%- else %}
    let scale = unpack2x16float(words.z >> words.w).x;
    return mat2x4f(unpack4x8snorm(words.x) * scale, unpack4x8snorm(words.y) * scale);
{%- endif %}
}
