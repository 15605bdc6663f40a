// The next token of each sequence in one dispatch, a workgroup to a row: for software adapters and short rows.
{{- use("sample/row.wgsl") }}

var<workgroup> shared_row: Row;
var<workgroup> histogram: array<atomic<u32>, SIZE>;
var<workgroup> shared_choice: vec2u;

fn logit(row: Row, token: u32) -> f32 {
    return logits_load(row.first + token);
}

// Of the tokens at or above `floor`, the highest rank at or above which they weigh `wanted`. A token weighs 1 or, with
// a `mass_scale`, its probability in fixed point. The rank is found a byte at a time, by a histogram.
fn rank_reaching(row: Row, local: u32, floor: u32, wanted: u32, largest: f32, mass_scale: f32) -> u32 {
    var prefix = 0u;
    var missing = wanted;
    for (var done = 0u; done < 32u; done += 8u) {
        atomicStore(&histogram[local], 0u);
        workgroupBarrier();
        for (var token = local; token < params.vocabulary; token += SIZE) {
            let rank = rank_of(logit(row, token));
            if rank >= floor && (rank & ~(0xffffffffu >> done)) == prefix {
                let mass = fixed_mass(row, rank, largest, mass_scale);
                atomicAdd(&histogram[(rank >> (24u - done)) & 255u], select(1u, mass, mass_scale > 0.0));
            }
        }
        workgroupBarrier();
        if local == 0u {
            var choice = vec2u(255u, missing);
            while choice.x > 0u && atomicLoad(&histogram[choice.x]) < choice.y {
                choice -= vec2u(1u, atomicLoad(&histogram[choice.x]));
            }
            shared_choice = choice;
        }
        let choice = workgroupUniformLoad(&shared_choice);
        prefix |= choice.x << (24u - done);
        missing = choice.y;
    }
    return max(prefix, floor);
}

fn total_mass(row: Row, local: u32, floor: u32, largest: f32) -> f32 {
    var mass = 0.0;
    for (var first = 0u; first < params.vocabulary; first += SIZE) {
        let token = min(first + local, params.vocabulary - 1u);
        let rank = rank_of(logit(row, token));
        mass += select(0.0, exp(exponent(row, rank, largest)), rank >= floor && first + local < params.vocabulary);
    }
    candidates[local] = vec2u(bitcast<u32>(mass), 0u);
    workgroupBarrier();
    if local == 0u {
        for (var i = 1u; i < SIZE; i++) {
            mass += bitcast<f32>(candidates[i].x);
        }
        shared_choice = vec2u(bitcast<u32>(mass), 0u);
    }
    return bitcast<f32>(workgroupUniformLoad(&shared_choice).x);
}

fn draw(row: Row, local: u32, largest: f32) -> u32 {
    var floor = 0u;
    if row.top_k > 0u {
        floor = rank_reaching(row, local, floor, row.top_k, largest, 0.0);
    }
    if row.top_p < 1.0 {
        let wanted = max(u32(row.top_p * 0x1p31f), 1u);
        floor = rank_reaching(row, local, floor, wanted, largest, 0x1p31f / total_mass(row, local, floor, largest));
    }
    // All lanes take the same number of turns: OpenGL on Mesa 22 loses the candidate of one that leaves early.
    var best = NO_CANDIDATE;
    for (var first = 0u; first < params.vocabulary; first += SIZE) {
        let token = min(first + local, params.vocabulary - 1u);
        best = better(best, noisy_candidate(row, token, rank_of(logit(row, token)), floor, largest));
    }
    return best_of(best, local).y;
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup);
    if local == 0u {
        shared_row = row_of(index);
    }
    let row = workgroupUniformLoad(&shared_row);

    var own = NO_CANDIDATE;
    for (var first = 0u; first < params.vocabulary; first += SIZE) {
        let token = min(first + local, params.vocabulary - 1u);
        own = better(own, vec2u(rank_of(logit(row, token)), token));
    }
    let best = best_of(own, local);
    var token = best.y;
    if row.temperature > 0.0 {
        token = draw(row, local, value_of(best.x));
    }
    if local == 0u {
        tokens_store(index, select(NO_CANDIDATE.y, token, is_finite(best.x)));
    }
}
