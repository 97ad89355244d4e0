// What threads.cpp offers to a kernel.
#pragma once

struct Index {
    unsigned x, y, z;
};
struct alignas(16) Offer {
    unsigned char bytes[48];
};

extern Index threadIdx, blockIdx, gridDim;
extern bool has_waited;
extern char* dynamic_shared;

[[noreturn]] void fail(const char* problem);
void __syncthreads();
void let_other_warps_run();

// Wait for the rest of the warp, and return what each of its lanes offered.
const Offer* exchange(const void* bytes, int size);

// `pairs` has two words of row g, two of row g + 8, and two of column g.
void multiply_fragments(float (&sums)[4], const unsigned (&pairs)[6]);

// Run `kernel` in every thread of the grid. Returns null, or else what went wrong.
const char* run_grid(void (*kernel)(const void*), const void* arguments, Index grid, int threads);
