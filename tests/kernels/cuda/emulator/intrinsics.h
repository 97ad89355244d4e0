// Stands in for source/intrinsics.cuh, and for what nvcc itself provides, so that g++ can build a kernel.
// The emulator sets HAS_MMA.
#include <cuda_threads.h>

#define INLINE inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <typename T>
T min(T a, T b) {
    return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
    return a < b ? b : a;
}
template <typename T>
T __ldg(const T* address) {
    return *address;
}

extern "C" float fminf(float, float), fmaxf(float, float), fabsf(float), rintf(float), sqrtf(float),
    logf(float), log1pf(float), expf(float), exp2f(float), sinf(float), cosf(float);
#define __expf expf
#define __sinf sinf
#define __cosf cosf
#define __ffs __builtin_ffs
#define __ldcg __ldg
#define fmaf __builtin_fmaf
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __float2int_rn(float x) { return x == x ? rintf(x) : 0; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

inline void __threadfence() {}
inline int atomicAdd(int* address, int amount) { return (*address += amount) - amount; }

inline unsigned atomicInc(unsigned* address, unsigned limit) {
    unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    return old;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
    return *(const T*)exchange(&value, sizeof value)[lane & 31].bytes;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const Offer* votes = exchange(&vote, sizeof vote);
    unsigned result = 0;
    for (int lane = 0; lane < 32; lane++) result |= unsigned(votes[lane].bytes[0]) << lane;
    return result;
}

inline int __syncthreads_or(int vote) {
    static int any;
    __syncthreads();
    any = 0;
    __syncthreads();
    any |= vote;
    __syncthreads();
    return any;
}

inline void __syncwarp() { __ballot_sync(0, true); }

inline unsigned half_bits(_Float16 value) { return __builtin_bit_cast(unsigned short, value); }
inline unsigned pair_of(float low, float high) { return half_bits(low) | half_bits(high) << 16; }
inline float low_of(unsigned pair) { return __builtin_bit_cast(_Float16, (unsigned short)pair); }
inline float high_of(unsigned pair) { return low_of(pair >> 16); }
inline unsigned pair_sub(unsigned a, unsigned b) {
    return pair_of(low_of(a) - low_of(b), high_of(a) - high_of(b));
}
inline unsigned pair_mul(unsigned a, unsigned b) {
    return pair_of(low_of(a) * low_of(b), high_of(a) * high_of(b));
}
inline unsigned and_xor(unsigned a, unsigned mask, unsigned flip) { return (a & mask) ^ flip; }

inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    return pair_of(low_of(a) * low_of(b) + low_of(c), high_of(a) * high_of(b) + high_of(c));
}

inline void tensor_mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    if (!HAS_MMA) fail("the card has no such tensor cores");
    const unsigned pairs[6] = {a.x, a.z, a.y, a.w, b0, b1};
    multiply_fragments(sums, pairs);
}

inline void mma_bytes(int (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    if (!HAS_MMA) fail("the card has no such tensor cores");
    const unsigned words[6] = {a.x, a.z, a.y, a.w, b0, b1};
    const Offer* lanes = exchange(words, sizeof words);
    auto word = [&](int lane, int index) { return ((const int*)lanes[lane].bytes)[index]; };
    unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] = __dp4a(word(4 * g + k % 4, i / 2 * 2 + k / 4),
                             word(4 * (2 * t + i % 2) + k % 4, 4 + k / 4), sums[i]);
}

// Touches both ends, so that a range outside its allocation is caught.
inline void prefetch(const char* address, int bytes) {
    if (((unsigned long long)address | bytes) % 16) fail("a prefetch is misaligned");
    *(volatile const char*)address, *(volatile const char*)(address + bytes - 1);
}

inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels() { has_waited = true; }
inline char* dynamic_shared_memory() { return dynamic_shared; }

// The copy is made at once, so one that comes too soon spoils what slower warps have yet to read.
struct Delivery {
    int arrived;

    void prepare() { arrived = 0; }

    void start(void* to, const void* from, int bytes) {
        if (((unsigned long long)to | (unsigned long long)from | bytes) % 16) fail("a copy is misaligned");
        __builtin_memcpy(to, from, bytes);
        arrived++;
    }

    void wait(int number) {
        while (arrived <= number) let_other_warps_run();
    }
};

inline void group_mma(float (&sums)[8][4], uint4 a, const char* b, int k) {
    for (int f = 0; f < 8; f++) {
        const unsigned* own = (const unsigned*)(b + 2048 * f + 256 * k) + threadIdx.x % 32;
        tensor_mma(sums[f], a, own[0], own[32]);
    }
}

inline void begin_group_mma() {}
inline void commit_group_mma() {}
inline void finish_group_mma() {}
inline void pin(auto&) {}
