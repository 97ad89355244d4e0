// A few tokens times a coded matrix. A SIMD group takes SIMD_ROWS rows and TOKENS tokens, and its lanes share
// out the columns. Past the last row or token it repeats that one, and stores nothing.

const uint lane = thread_index_in_simdgroup;
const uint tokens = uint(x_shape[0]), runs = uint(x_shape[1]) / 16, rows = uint(low_shape[0]);
const uint first_row = (threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * SIMD_ROWS;
const uint first_token = threadgroup_position_in_grid.y * TOKENS;

float sums[SIMD_ROWS * TOKENS] = {0.0f};
for (uint run = lane; run < runs; run += 32) {
    _Pragma("clang loop unroll(full)")
    for (int r = 0; r < SIMD_ROWS; r++) {
        const uint row = metal::min(first_row + uint(r), rows - 1u);
        float4 weights[4];
        read_run(low, high, scales, offsets, sub_scales, sub_offsets, levels, row * runs + run, weights);
        _Pragma("clang loop unroll(full)")
        for (int t = 0; t < TOKENS; t++) {
            const uint token = metal::min(first_token + uint(t), tokens - 1u);
            const device float4* inputs = (const device float4*)x + 4 * (token * runs + run);
            for (int i = 0; i < 4; i++) sums[r * TOKENS + t] += metal::dot(weights[i], inputs[i]);
        }
    }
}

for (int i = 0; i < SIMD_ROWS * TOKENS; i++) {
    const uint row = first_row + uint(i / TOKENS), token = first_token + uint(i % TOKENS);
    const float sum = metal::simd_sum(sums[i]);
    if (lane == 0 && row < rows && token < tokens) out[token * rows + row] = sum;
}
