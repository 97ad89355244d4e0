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

constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 BOTH = 0x00010001;  // repeats 16 bits in both halves of a word
constexpr float LARGEST_HALF = 65504;

INLINE constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
INLINE u32 twice(float value) { return pair_of(value, value); }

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

// The index-th pair of BITS-bit codes in a word, less `zero`, in half precision. No conversion is needed:
// a code that lies `place` bits up a mantissa, under the exponent of 1024 >> place, adds itself to that.
template <int BITS>
INLINE u32 integer_pair(u32 word, int index, int zero) {
    int place = index * BITS % 8;
    u32 mask = ((1u << BITS) - 1) * BOTH << place, exponent = ((25 - place) << 10) * BOTH;
    return pair_sub(and_xor(word >> (index * BITS - place), mask, exponent),
                    exponent + (zero << place) * BOTH);
}
