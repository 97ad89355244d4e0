// Some rows of a tensor, in the forms that are wanted. A block takes a row, and a warp 32 columns at a time.
#include "activations.cuh"

struct Gather {
    const int* count;
    const int* rows;  // null takes them in order
    const float* values;
    Output output;
};

KERNEL(THREADS, 1) gather(const Gather p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x, width = p.output.width;
    if (row >= *p.count) return;
    int source = p.rows ? p.rows[row] : row;
    for (int column = threadIdx.x; column < width; column += THREADS) {
        float value = p.values[source * width + column];
        emit(p.output, row, column, value, gain_of(p.output, column));
        float squares = warp_sum(value * value);
        if (p.output.squares && lane() == 0) p.output.squares[row * p.output.parts + column / 32] = squares;
    }
}
