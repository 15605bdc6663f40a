{# The start of a shader for matrix units, in Dawn's dialect. `units` has the adapter's shape. -#}
enable f16;
enable subgroups;
enable subgroup_size_control;
enable chromium_experimental_subgroup_matrix;
// A subgroup's place in a tile is the same for all its lanes, which Tint cannot tell.
diagnostic(off, chromium.subgroup_matrix_uniformity);
{{- use("lib/halves.wgsl") }}

// Sums += Left · Right, of M × K by K × N. The types name their columns first.
const M = {{ units.m }}u;
const N = {{ units.n }}u;
const K = {{ units.k }}u;
alias Left = subgroup_matrix_left<f16, K, M>;
alias Right = subgroup_matrix_right<f16, N, K>;
alias Sums = subgroup_matrix_result<f32, N, M>;
