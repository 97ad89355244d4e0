// Some rows of a tensor, in the forms that are wanted. A block takes a row.
#include "finishing.cuh"

struct Gather {
    const int* count;
    const int* rows;  // null takes them in order
    const float* values;
    Output output;
};

KERNEL(THREADS, 1) gather(const Gather p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x;
    if (row >= *p.count) return;
    emit_all(p.output, row, p.values + u64(p.rows ? p.rows[row] : row) * p.output.width);
}
