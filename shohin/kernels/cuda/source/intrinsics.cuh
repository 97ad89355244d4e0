// Every line of PTX in the back end. The emulator replaces this file, and only this file.
// Half-precision numbers travel as pairs in 32-bit words, the first in the low half.

#define INLINE __device__ __forceinline__

constexpr bool HAS_MMA = __CUDA_ARCH__ >= 750;  // Volta's tensor cores take other shapes

INLINE unsigned pair_of(float low, float high) {
    unsigned pair;
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
}

INLINE float low_of(unsigned pair) {
    float low;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(low) : "r"(pair));
    return low;
}

INLINE unsigned pair_sub(unsigned a, unsigned b) {
    unsigned result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE unsigned pair_mul(unsigned a, unsigned b) {
    unsigned result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// (a & mask) ^ flip in one instruction; the compiler takes two when both are constants.
INLINE unsigned and_xor(unsigned a, unsigned mask, unsigned flip) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(mask), "r"(flip));
    return result;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8) on the tensor cores. With g = lane / 4 and t = lane % 4:
//   a.x: row g, columns 2t and 2t + 1      a.y: the same of row g + 8      a.z, a.w: 8 columns further on
//   b0: column g, rows 2t and 2t + 1       b1: 8 rows further down
//   sums[0], sums[1]: row g, columns 2t and 2t + 1                         sums[2], sums[3]: row g + 8
INLINE void tensor_mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 750
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// The same for signed bytes, 16 x 32 by 32 x 8. A word has four columns of a, or four rows of b, from 4t on.
INLINE void mma_bytes(int (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 750
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%4}, {%8}, {%0,%1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2,%3}, {%5}, {%8}, {%2,%3};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%6}, {%9}, {%0,%1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2,%3}, {%7}, {%9}, {%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// Ask for bytes in the L2 cache. The whole warp calls it; address and length are multiples of 16.
INLINE void prefetch(const char* address, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
    for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at));
#endif
}

// From Hopper on, a kernel starts while those before it still run. Until it has waited, it may read only
// weights and the step's description, and may write nothing but shared memory.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE char* dynamic_shared_memory() {
    extern __shared__ __align__(128) char bytes[];
    return bytes;
}

// The rest is Hopper's alone.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies to shared memory that no thread carries out. One thread starts each, once the last has been awaited.
struct Delivery {
    unsigned long long barrier;

    INLINE void prepare() {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }

    INLINE void start(void* to, const void* from, int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
            :
            : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this))
            : "memory");
    }

    // For the copy with this number, counted from 0.
    INLINE void wait(int number) {
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            "@!done bra again;}"
            :
            : "r"(shared_address(this)), "r"(number & 1)
            : "memory");
    }
};

// Four neighbouring warps each start `tensor_mma` for eight fragments, and share the second operands. Those
// lie in shared memory as [fragment][k from 0 to 7][b0, b1][lane], and a descriptor counts in 16 bytes. From
// `begin_group_mma` until `finish_group_mma`, the registers belong to the tensor cores.
INLINE void group_mma(float (&sums)[8][4], uint4 a, const char* b, int k) {
    constexpr unsigned TO_B1 = 128 / 16, TO_NEXT_FRAGMENT = 2048 / 16;
    unsigned low = (shared_address(b) / 16 % 0x4000 | TO_B1 << 16) + 2 * TO_B1 * k;
#define FOUR(f) "+f"(sums[f][0]), "+f"(sums[f][1]), "+f"(sums[f][2]), "+f"(sums[f][3])
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
        "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
        : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"((unsigned long long)TO_NEXT_FRAGMENT << 32 | low));
#undef FOUR
}

INLINE void begin_group_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_group_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void finish_group_mma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving the use of a register across one of those.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
#endif
