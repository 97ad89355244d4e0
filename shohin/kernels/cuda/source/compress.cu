// Compress a full KV page to Q8 or Q4 by the formulas in kv.py. A block takes one head of one layer.
#include "pages.cuh"

struct Compress {
    char* pool;
    u64 source;
    u64 destination;
};

using Numbers = float[PAGE_TOKENS][HEAD_SIZE + 1];

template <int BITS>
INLINE void expand(const Head<BITS>& head, bool keys, Numbers& numbers) {
    for (int i = threadIdx.x; i < PAGE_TOKENS * HEAD_SIZE; i += THREADS) {
        int token = i / HEAD_SIZE, channel = i % HEAD_SIZE;
        Place at = keys ? key_place(token, channel) : value_place(token, channel);
        int code = head.unit(at) >> at.pair % head.PAIRS * BITS & (1 << BITS) - 1;
        float& number = numbers[token][channel];
        if (BITS == 16) number = low_of(code);
        else if (keys)
            number =
                low_of(head.key_offsets[channel]) + low_of(head.key_scales[channel / head.KEY_GROUP]) * code;
        else number = low_of(head.value_scales[token]) * (code - head.VALUE_ZERO);
    }
}

INLINE float steps(float number, u16 scale) { return low_of(scale) == 0 ? 0 : rintf(number / low_of(scale)); }

// Turn keys into their codes, unclamped, in place.
template <int BITS>
INLINE void code_keys(const Head<BITS>& head, Numbers& keys) {
    int channel = min(int(threadIdx.x), HEAD_SIZE - 1);
    float least = keys[0][channel], greatest = least;
    for (int token = 1; token < PAGE_TOKENS; token++)
        least = fminf(least, keys[token][channel]), greatest = fmaxf(greatest, keys[token][channel]);
    u16 offset = half_of(least);
    u16 scale = half_of(warp_max<Head<BITS>::KEY_GROUP>(greatest - low_of(offset)) / ((1 << BITS) - 1));
    __syncthreads();
    if (threadIdx.x >= HEAD_SIZE) return;
    head.key_offsets[channel] = offset;
    if (channel % head.KEY_GROUP == 0) head.key_scales[channel / head.KEY_GROUP] = scale;
    for (int token = 0; token < PAGE_TOKENS; token++)
        keys[token][channel] = steps(keys[token][channel] - low_of(offset), scale);
}

template <int BITS>
INLINE void code_values(const Head<BITS>& head, Numbers& values) {
    for (int token = warp(); token < PAGE_TOKENS; token += THREADS / 32) {
        float above = minus_infinity(), below = above;
        for (int c = lane(); c < HEAD_SIZE; c += 32) {
            above = fmaxf(above, values[token][c]);
            below = fmaxf(below, -values[token][c]);
        }
        above = warp_max(above), below = warp_max(below);
        u16 scale = half_of((above >= below ? above : -below) / -head.VALUE_ZERO);
        if (lane() == 0) head.value_scales[token] = scale;
        for (int c = lane(); c < HEAD_SIZE; c += 32)
            values[token][c] = steps(values[token][c], scale) + head.VALUE_ZERO;
    }
}

template <int BITS>
INLINE void compress_to(const Compress& p, Numbers& numbers) {
    __shared__ u8 placed[SLABS][32][2][8];  // [slab][lane][half][pair]
    Head<BITS> head(p.pool, p.destination, blockIdx.x);
    for (int keys = 0; keys < 2; keys++) {
        with_head(p.pool, p.source, blockIdx.x, [&](auto source) { expand(source, keys, numbers); });
        __syncthreads();
        if (keys) code_keys(head, numbers);
        else code_values(head, numbers);
        __syncthreads();
        for (int i = threadIdx.x; i < PAGE_TOKENS * HEAD_SIZE; i += THREADS) {
            int token = i / HEAD_SIZE, channel = i % HEAD_SIZE;
            Place at = keys ? key_place(token, channel) : value_place(token, channel);
            placed[at.slab % SLABS][at.lane][at.half][at.pair] =
                fminf(fmaxf(numbers[token][channel], 0), (1 << BITS) - 1);
        }
        __syncthreads();
        for (int i = threadIdx.x * head.PAIRS; i < PAGE_TOKENS * HEAD_SIZE; i += THREADS * head.PAIRS) {
            int slab = i / 512, owner = i / 16 % 32, half = i / 8 % 2, pair = i % 8, unit = 0;
            UNROLL for (int j = 0; j < head.PAIRS; j++) unit |= placed[slab][owner][half][pair + j]
                                                                << j * BITS;
            head.unit({keys ? slab : SLABS + slab, owner, pair, half}) = unit;
        }
    }
}

KERNEL(THREADS, 1) compress(const Compress p) {
    static_assert(THREADS >= HEAD_SIZE, "a thread takes a channel");
    __shared__ Numbers numbers;
    wait_for_earlier_kernels();
    compress_to<TARGET_BITS>(p, numbers);
}
