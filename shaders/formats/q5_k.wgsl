// Q5_K: Q4_K with a fifth bit for each weight.

fn q5_k_scales(run: Q5_K_Run) -> vec4f {
    return six_bit_scales(run.header, run.index);
}

fn q5_k_bytes(run: Q5_K_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad) | (one_bit(run.high, quad) << 4u);
}
{{- use("lib/six_bit_scales.wgsl") }}
