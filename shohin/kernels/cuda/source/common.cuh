// Small helpers that all kernels share.
#include "intrinsics.cuh"

#define PRAGMA(words) _Pragma(#words)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define ROLLED UNROLL_BY(1)
#define KERNEL(threads, resident_blocks) \
    extern "C" __global__ __launch_bounds__(threads, resident_blocks) void

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int WARPS = THREADS / 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 BOTH = 0x00010001;  // repeats 16 bits in both halves of a word
constexpr u32 EACH_BYTE = 0x01010101;
constexpr float LARGEST_HALF = 65504;

INLINE constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
INLINE u32 twice(float value) { return pair_of(value, value); }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float silu(float x) { return __fdividef(x, 1 + __expf(fminf(-x, 80))); }

INLINE float taken(float& sum) {
    float value = sum;
    sum = 0;
    return value;
}

// What half precision cannot hold becomes NaN, which reaches the logits. A softmax could lose an infinity.
INLINE u16 half_of(float value) {
    return pair_of(fabsf(value) <= LARGEST_HALF ? value : __uint_as_float(0x7fffffff), 0);
}

// Reductions over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <int END = 32, int FIRST = 1>
INLINE float warp_sum(float value) {
    UNROLL for (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

template <int END = 32, typename T>
INLINE T warp_max(T value) {
    UNROLL for (int bit = 1; bit < END; bit *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// Whether this block is the last of `blocks` to get here, and so sees what the others wrote.
INLINE bool arrives_last(u32* arrivals, int blocks) {
    __shared__ bool last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return last;
}

// `tensor_mma`, or on a card without it the same by shuffles.
INLINE void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    if constexpr (HAS_MMA) return tensor_mma(sums, a, b0, b1);
    ROLLED for (int t = 0; t < 4; t++)
        UNROLL for (int far = 0; far < 2; far++) {
            u32 rows[2], columns[2];
            rows[0] = __shfl_sync(ALL_LANES, far ? a.z : a.x, lane() / 4 * 4 + t);
            rows[1] = __shfl_sync(ALL_LANES, far ? a.w : a.y, lane() / 4 * 4 + t);
            UNROLL for (int n = 0; n < 2; n++)
                columns[n] = __shfl_sync(ALL_LANES, far ? b1 : b0, (lane() % 4 * 2 + n) * 4 + t);
            UNROLL for (int i = 0; i < 4; i++)
                UNROLL for (int shift = 0; shift < 32; shift += 16)
                    sums[i] = fmaf(low_of(rows[i / 2] >> shift), low_of(columns[i % 2] >> shift), sums[i]);
        }
}

// The pair of BITS-bit codes that lie `place` bits up each half of a word, less `zero`, in half precision. No
// conversion is needed: such a code, in a mantissa under the exponent of 1024 >> place, adds itself to that.
template <int BITS>
INLINE u32 placed_pair(u32 word, int place, int zero) {
    u32 mask = ((1u << BITS) - 1) * BOTH << place, exponent = ((25 - place) << 10) * BOTH;
    return pair_sub(and_xor(word, mask, exponent), exponent + (zero << place) * BOTH);
}

// The index-th pair of a word that is full of them.
template <int BITS>
INLINE u32 integer_pair(u32 word, int index, int zero) {
    return placed_pair<BITS>(word >> index * BITS / 8 * 8, index * BITS % 8, zero);
}
