// NumPy's rules for integers. The work is unsigned, since drivers differ on signed division and on overflow.

// An i32 or a u32, so that one function serves both and any mix of them.
struct Integer {
    bits: u32,
    is_negative: bool,
}

fn negated_if(bits: u32, condition: bool) -> u32 {
    return select(bits, 0u - bits, condition);
}

// −1, 0 or 1, as a is under, at or over b.
fn integer_order(a: Integer, b: Integer) -> i32 {
    let of_bits = i32(a.bits > b.bits) - i32(a.bits < b.bits);
    return select(select(1, -1, a.is_negative), of_bits, a.is_negative == b.is_negative);
}

fn integer_quotient(a: Integer, b: Integer) -> u32 {
    let dividend = negated_if(a.bits, a.is_negative);
    let divisor = max(negated_if(b.bits, b.is_negative), 1u);
    let is_negative = a.is_negative != b.is_negative;
    let magnitude = dividend / divisor + u32(is_negative && dividend % divisor != 0u);
    return select(negated_if(magnitude, is_negative), 0u, b.bits == 0u);
}

fn integer_remainder(a: Integer, b: Integer) -> u32 {
    return select(a.bits - integer_quotient(a, b) * b.bits, 0u, b.bits == 0u);
}

// WGSL takes the count modulo 32. Here a larger or a negative one shifts every bit out.
fn shifted_left(a: Integer, count: Integer) -> u32 {
    return select(a.bits << (count.bits & 31u), 0u, count.bits > 31u);
}

fn shifted_right(a: Integer, count: Integer) -> u32 {
    let fill = select(0u, 0xffffffffu, a.is_negative);
    return fill ^ select((a.bits ^ fill) >> (count.bits & 31u), 0u, count.bits > 31u);
}

// As in PyTorch, a negative power is 0 unless the base is 1 or −1.
fn integer_power(a: Integer, b: Integer) -> u32 {
    var result = 1u;
    var square = a.bits;
    for (var bits = b.bits; bits != 0u; bits >>= 1u) {
        result *= select(1u, square, bits % 2u == 1u);
        square *= square;
    }
    return select(result, 0u, b.is_negative && negated_if(a.bits, a.is_negative) != 1u);
}
