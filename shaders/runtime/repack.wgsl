// Rows in ggml's layout become planes, as `Format.repack` makes them on the host. An invocation writes one word.

const BLOCK_BYTES = {{ format.row_bytes(32 * format.runs_per_block) }}u;
const RUNS = {{ format.runs_per_block }}u;

// Zero past the row's end, since the last run of a row of floats may be short.
fn source_byte(row: u32, offset: u32) -> u32 {
    let at = row * params.row_bytes + min(offset, params.row_bytes - 1u);
    return select(0u, (source_load(at / 4u) >> (at % 4u * 8u)) & 255u, offset < params.row_bytes);
}

// ggml's blocks start at any byte.
fn source_word(row: u32, offset: u32) -> u32 {
    let at = row * params.row_bytes + offset;
    let shift = at % 4u * 8u;
    let low = source_load(at / 4u);
    return select((low >> shift) | (source_load((at + 3u) / 4u) << (32u - shift)), low, shift == 0u);
}

// For a plane that copies `count` bytes from `start` in each block, and pads them to `size`.
fn copied_word(row: u32, offset: u32, start: u32, count: u32, size: u32) -> u32 {
    var word = 0u;
    for (var i = 0u; i < 4u; i++) {
        let within = (offset + i) % size;
        let byte = source_byte(row, (offset + i) / size * BLOCK_BYTES + start + within);
        word |= select(0u, byte, within < count) << (8u * i);
    }
    return word;
}
{%- if format.quants %}

// One of a block's quads, with a quant in each byte.
fn quad_of(row: u32, block: u32, quad: u32) -> u32 {
    var quants = 0u;
    {%- for field in format.quants.fields %}
    {
        let start = block * BLOCK_BYTES + {{ format.fields.fields[field.name][1] }}u;
        {%- if field.words %}
        let stretch = quad / {{ field.words }}u;
        let word = source_word(row, start + 4u * (stretch / {{ 8 // field.width }}u * {{ field.words }}u + quad % {{ field.words }}u));
        let bits = (word >> (stretch % {{ 8 // field.width }}u * {{ field.width }}u)) & ({{ 2 ** field.width - 1 }}u * 0x01010101u);
        {%- else %}
        let bits = (((source_word(row, start) >> (4u * quad)) & 15u) * 0x00204081u) & 0x01010101u;
        {%- endif %}
        quants |= bits << {{ field.shift }}u;
    }
    {%- endfor %}
    return quants;
}

// For a plane with `width` bits of each quant, from bit `shift`.
fn cut_word(row: u32, index: u32, shift: u32, width: u32) -> u32 {
    let run = index / width;
    var word = 0u;
    for (var first = 0u; first < 8u; first += width) {
        let quants = quad_of(row, run / RUNS, run % RUNS * 8u + first + index % width);
        word |= ((quants >> shift) & (((1u << width) - 1u) * 0x01010101u)) << first;
    }
    return word;
}
{%- endif %}

fn packed_word(row: u32, offset: u32) -> u32 {
{%- for plane in format.planes %}
    {%- set first, end = format.plane_starts[loop.index0 : loop.index + 1] %}
    if offset < {{ end }}u * params.blocks {
        let within = offset - {{ first }}u * params.blocks;
    {%- if plane.width is defined %}
        return cut_word(row, within / 4u, {{ plane.shift }}u, {{ plane.width }}u);
    {%- else %}
        return copied_word(row, within, {{ plane.start }}u, {{ format.copied_bytes(plane) }}u, {{ end - first }}u);
    {%- endif %}
    }
{%- endfor %}
    return 0u;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 256u + local;
    if index < params.rows * params.row_words {
        packed_store(index, packed_word(index / params.row_words, index % params.row_words * 4u));
    }
}
