// CUDA's threads as coroutines on one processor.
//
// Blocks run in turn. Within a block, a warp runs until it meets __syncthreads, and within a warp the lanes
// take turns from one exchange to the next. So warps drift as far apart as a GPU may let them, which shows up
// a missing barrier. Lanes that disagree on where they are end the launch with an error.
#undef _FORTIFY_SOURCE  // which would refuse a longjmp to another stack
#include <cuda_threads.h>

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

Index threadIdx, blockIdx, gridDim;
bool has_waited;
char* dynamic_shared;

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MOST_SPINS = 10000;
enum Stop { EXCHANGE, SPIN, BARRIER, END };

struct Thread {
    jmp_buf place;
    Stop stop;
    unsigned exchanges;
} threads[MAX_THREADS];

alignas(64) char stacks[MAX_THREADS][STACK_BYTES + 256];  // uneven, or their tops would share a cache set
Offer offers[2][32];                                      // a lane can be one exchange ahead of another
jmp_buf launcher;
void (*running_kernel)(const void*);
const void* running_arguments;
const char* failure;

// Hand over to the next lane. After the last, the warp goes round again or the launcher moves on.
void pause(Stop stop) {
    unsigned self = threadIdx.x, first = self / 32 * 32;
    threads[self].stop = stop;
    if (stop != threads[first].stop) fail("the lanes of a warp have parted ways");
    if (_setjmp(threads[self].place)) return;
    if (self % 32 == 31 && stop != EXCHANGE) _longjmp(launcher, 1);
    threadIdx.x = first + (self + 1) % 32;
    _longjmp(threads[threadIdx.x].place, 1);
}

void thread_main() {
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(launcher, 1);
    while (true) {
        running_kernel(running_arguments);
        pause(END);
    }
}

void create_thread(unsigned index) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    makecontext(&context, thread_main, 0);
    threadIdx.x = index;
    if (!_setjmp(launcher)) setcontext(&context);
}

void run_warp(unsigned warp) {
    threadIdx.x = warp * 32;
    if (!_setjmp(launcher)) _longjmp(threads[warp * 32].place, 1);
}

// Odd blocks take their warps backwards, so that no result can rest on the order.
void run_block(unsigned warps) {
    auto run_those_at = [&](Stop stop) {
        bool any = false;
        for (unsigned i = 0; i < warps && !failure; i++) {
            unsigned warp = (blockIdx.x + blockIdx.y) % 2 ? warps - 1 - i : i;
            if (threads[warp * 32].stop == stop) run_warp(warp), any = true;
        }
        return any;
    };
    for (unsigned warp = 0; warp < warps; warp++) threads[warp * 32].stop = BARRIER;
    while (run_those_at(BARRIER))
        for (int rounds = 0; run_those_at(SPIN); rounds++)
            if (rounds == MOST_SPINS) failure = "a warp waits for what never comes";
}

Offer* next_offers() { return offers[threads[threadIdx.x].exchanges++ % 2]; }

}  // namespace

void fail(const char* problem) {
    failure = problem;
    _longjmp(launcher, 1);
}

void __syncthreads() { pause(BARRIER); }
void let_other_warps_run() { pause(SPIN); }

const Offer* exchange(const void* bytes, int size) {
    Offer* round = next_offers();
    memcpy(round[threadIdx.x % 32].bytes, bytes, size);
    pause(EXCHANGE);
    return round;
}

void multiply_fragments(float (&sums)[4], const unsigned (&pairs)[6]) {
    using Four = float __attribute__((vector_size(16), may_alias));
    _Float16 halves[12];
    float numbers[12];
    memcpy(halves, pairs, sizeof halves);
    for (int i = 0; i < 12; i++) numbers[i] = halves[i];
    auto lanes = (const Four(*)[3])exchange(numbers, sizeof numbers);
    unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        Four total = {};
        for (int k = 0; k < 4; k++) total += lanes[4 * g + k][i / 2] * lanes[4 * (2 * t + i % 2) + k][2];
        sums[i] += total[0] + total[1] + total[2] + total[3];
    }
}

const char* run_grid(void (*kernel)(const void*), const void* arguments, Index grid, int count) {
    static int created = 0;
    if (failure) created = 0;  // the threads were left in the middle of a kernel
    for (; created < count; created++) create_thread(created), threads[created].exchanges = 0;
    running_kernel = kernel, running_arguments = arguments, gridDim = grid;
    failure = nullptr, has_waited = false;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x && !failure; blockIdx.x++) run_block(count / 32);
    return failure ? failure : has_waited ? nullptr : "no thread waited for the earlier kernels";
}
