// A known amount of arithmetic, 4,096 multiply-adds an invocation, which is timed to set the work budget.

@group(0) @binding(0) var<storage, read_write> sums: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) local: u32) {
    let factor = vec4f(sums[64]);  // the compiler cannot know it
    var a = vec4f(0.0, 1.0, 2.0, 3.0) + f32(local);
    var b = a + 4.0;
    var c = a + 8.0;
    var d = a + 12.0;
    for (var turn = 0u; turn < 128u; turn++) {
        a = fma(fma(a, factor, factor), factor, factor);
        b = fma(fma(b, factor, factor), factor, factor);
        c = fma(fma(c, factor, factor), factor, factor);
        d = fma(fma(d, factor, factor), factor, factor);
    }
    sums[local] = dot(a + b + c + d, vec4f(1.0));
}
