// Q4_K: weight = d · scale · quant − dmin · minimum, with four bits a weight.
// A block of eight runs has one header: d and dmin as f16, then a 6-bit scale and minimum for each run.

fn q4_k_scales(run: Q4_K_Run) -> vec4f {
    return six_bit_scales(run.header, run.index);
}

fn q4_k_bytes(run: Q4_K_Run, quad: u32) -> u32 {
    return four_bits(run.low, quad);
}
{{- use("lib/six_bit_scales.wgsl") }}
