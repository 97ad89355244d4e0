// One block of one row to a threadgroup: the row's norm, the gains and signs, and the Hadamard transform, all
// in float32.

const uint lane = thread_index_in_simdgroup, team = simdgroup_index_in_threadgroup, own = 32 * team + lane;
const uint first = threadgroup_position_in_grid.x * BLOCK, row = threadgroup_position_in_grid.y * COLUMNS;
threadgroup float numbers[BLOCK];

float scale = metal::rsqrt(float(BLOCK));
if (HAS_NORM) {
    float squares = 0.0f;
    for (uint i = own; i < uint(COLUMNS); i += 32 * SIMDS) {
        const float number = static_cast<float>(x[row + i]);
        squares += number * number;
    }
    squares = metal::simd_sum(squares);
    if (lane == 0) numbers[team] = squares;
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    squares = 0.0f;
    for (int s = 0; s < SIMDS; s++) squares += numbers[s];
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    scale *= metal::rsqrt(squares / float(COLUMNS) + epsilon[0]);
}

for (uint i = own; i < uint(BLOCK); i += 32 * SIMDS) {
    numbers[i] = static_cast<float>(x[row + first + i]) * factors[first + i];
}
for (uint gap = 1; gap < uint(BLOCK); gap *= 2) {
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    for (uint i = own; i < uint(BLOCK / 2); i += 32 * SIMDS) {
        const uint at = 2 * i - (i & (gap - 1u));
        const float low = numbers[at], high = numbers[at + gap];
        numbers[at] = low + high;
        numbers[at + gap] = low - high;
    }
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
for (uint i = own; i < uint(BLOCK); i += 32 * SIMDS) out[row + first + i] = static_cast<T>(numbers[i] * scale);
