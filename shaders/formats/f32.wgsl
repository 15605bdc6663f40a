// f32: a run is eight planes of one quad each.

fn f32_quants(run: F32_Run, quad: u32) -> vec4f {
    let even = quad % 2u == 0u;
    let first = select(select(run.part3, run.part2, even), select(run.part1, run.part0, even), quad < 2u);
    let second = select(select(run.part7, run.part6, even), select(run.part5, run.part4, even), quad < 6u);
    return bitcast<vec4f>(select(second, first, quad < 4u));
}
