// Ends a compute pass, and adds it to the count by which the host knows that the driver dropped no work.

struct Counter {
    finished: u32,
    uploads: u32,  // the host sets this to 1 along with its other writes before a submit
}

@group(0) @binding(0) var<storage, read_write> counter: Counter;

@compute @workgroup_size(1)
fn main() {
    counter.finished += 1u + counter.uploads;
    counter.uploads = 0u;
}
