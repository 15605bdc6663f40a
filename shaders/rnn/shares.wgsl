// How a workgroup of persistent.wgsl shares out a recurrent matrix. An invocation takes four rows, ROW_LANES apart,
// and one of SLICES slices of the columns, which it works through in TURNS turns of four columns.
const ROW_LANES = {{ shares.row_lanes }}u;
const SLICES = {{ shares.slices }}u;
const TURNS = {{ shares.turns }}u;
const WORKGROUP_SIZE = ROW_LANES * SLICES;

// The arranged matrices are [direction, turn, column within the turn, invocation], in quads of rows.
fn arranged_at(direction: u32, turn: u32, column: u32, local: u32) -> u32 {
    return ((direction * TURNS + turn) * 4u + column) * WORKGROUP_SIZE + local;
}
