// The lowest finite f32, from which a search for the largest value starts. Masks often hold it, and it is not −∞.

const LOWEST = -0x1.fffffep+127f;
