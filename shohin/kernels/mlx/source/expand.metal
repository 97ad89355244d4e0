// The runs from bounds[0] up to bounds[1] of a coded matrix as floats, a run to a thread.

const uint index = thread_position_in_grid.x, run = bounds[0] + index;
if (run < bounds[1]) {
    float4 weights[4];
    read_run(low, high, scales, offsets, sub_scales, sub_offsets, levels, run, weights);
    device float4* results = (device float4*)out + 4 * index;
    for (int i = 0; i < 4; i++) results[i] = weights[i];
}
