// A workgroup's part of a row. It reads what other workgroups wrote only in a later dispatch.
// No barrier depends on a row's settings: a row that does not need a pass walks an empty slice.
{{- use("sample/row.wgsl") }}

// The tokens that a workgroup takes at once. All lanes take the same number of turns: OpenGL on Mesa 22 loses the
// candidate of one that leaves early.
const CHUNK = 4u * SIZE;

struct Slice {
    index: u32,  // among those of all rows
    row: u32,
    begin: u32,
    end: u32,
}

fn slice_of(workgroup: vec3u) -> Slice {
    let index = group_index(workgroup);
    let begin = index % params.slices * params.slice_size;
    return Slice(index, index / params.slices, begin, min(begin + params.slice_size, params.vocabulary));
}

struct Chunk {
    tokens: vec4u,  // past the end of the slice, its last again
    ranks: vec4u,
    inside: vec4<bool>,
}

fn chunk_of(row: Row, slice: Slice, first: u32) -> Chunk {
    let wanted = first + vec4u(0u, 1u, 2u, 3u) * SIZE;
    let at = min(wanted, vec4u(slice.end - 1u));
    let ranks = vec4u(
{%- for i in "xyzw" %}
        rank_of(logits_load(row.first + at.{{ i }})),
{%- endfor %}
    );
    return Chunk(at, ranks, wanted == at);
}
