// The rows of the tokens that have a draw. A block takes a draw, and a warp 32 columns at a time.
#include "activations.cuh"

struct Gather {
    const int* draws;
    const int* rows;
    const float* values;
    Output output;
};

KERNEL(THREADS, 1) gather(const Gather p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int draw = blockIdx.x, width = p.output.width;
    if (draw >= *p.draws) return;
    for (int column = threadIdx.x; column < width; column += THREADS) {
        float value = p.values[p.rows[draw] * width + column];
        emit(p.output, draw, column, value, gain_of(p.output, column));
        float squares = warp_sum(value * value);
        if (p.output.squares && lane() == 0) p.output.squares[draw * p.output.parts + column / 32] = squares;
    }
}
