// As much of Metal's language as the kernels use, over the CUDA emulator's threads.
#include <cuda_threads.h>
#include <stdint.h>

using half = _Float16;
using float16_t = half;
using uint = uint32_t;
using ushort = uint16_t;
using ulong = uint64_t;
using uint3 = Index;

template <typename To, typename From>
To as_type(From bits) {
    return __builtin_bit_cast(To, bits);
}

struct bfloat16_t {
    uint16_t bits;
    explicit bfloat16_t(float x) : bits((as_type<uint>(x) + 0x7FFF + (as_type<uint>(x) >> 16 & 1)) >> 16) {}
    operator float() const { return as_type<float>(uint(bits) << 16); }
};

struct alignas(8) half4 {
    half lanes[4];
};

struct alignas(16) float4 {
    float lanes[4];
    float4() = default;
    float4(float a, float b, float c, float d) : lanes{a, b, c, d} {}
    float4(float x) : float4(x, x, x, x) {}
    explicit float4(const half4& x) : float4(x.lanes[0], x.lanes[1], x.lanes[2], x.lanes[3]) {}
    float& operator[](int i) { return lanes[i]; }
    float operator[](int i) const { return lanes[i]; }
};

#define BY_LANE(op) \
    inline float4 operator op(float4 a, float4 b) { return {a[0] op b[0], a[1] op b[1], a[2] op b[2], a[3] op b[3]}; }
BY_LANE(+) BY_LANE(-) BY_LANE(*)

namespace metal {

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) { __syncthreads(); }

// Metal finds a mix of types ambiguous, and so do these.
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return b > a ? b : a; }

inline float dot(float4 a, float4 b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }
inline float log(float x) { return __builtin_logf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
namespace fast {
inline float exp(float x) { return __builtin_expf(x); }
}

inline float simd_sum(float x) {
    const Offer* offers = exchange(&x, sizeof x);
    float sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += *(const float*)offers[lane].bytes;
    return sum;
}

}  // namespace metal

#define device
#define constant
#define thread
#define threadgroup static  // threadgroups run one at a time
