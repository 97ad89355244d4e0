// Some rows of a tensor, in the forms that are wanted. A block takes a row.
#include "finishing.cuh"

struct Gather {
    const int* count;
    const int* rows;  // null takes them in order
    const float* values;
    const float* squares;  // of the values, if those are to be copied and not summed again
    Output output;
};

KERNEL(THREADS, 1) gather(const Gather p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x;
    if (row >= *p.count) return;
    int source = p.rows ? p.rows[row] : row, parts = p.output.parts;
    Output output = p.output;
    if (p.squares && output.squares) {
        for (int part = threadIdx.x; part < parts; part += THREADS)
            output.squares[row * parts + part] = p.squares[source * parts + part];
        output.squares = nullptr;
    }
    emit_all(output, row, p.values + u64(source) * output.width);
}
