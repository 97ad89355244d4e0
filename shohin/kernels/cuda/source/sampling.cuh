// Sampling as `Sampler` defines it, in two launches and without sorting.
//
// `summarise` spreads over the device and sums up each chunk of 256 logits. `choose` has one block for each
// draw, and goes back to a chunk's scores only where a filter cuts through it.
#include "common.cuh"

constexpr int NO_TOKEN = -1;
constexpr int CHUNK = 256;
constexpr int PER_LANE = CHUNK / 32;

struct Draw {
    const u32* mask;
    const int* adjusted;  // token ids, then their divisors, then their shifts
    u64 noise_key;
    int adjustments;
    int top_k;          // 0 keeps all
    float temperature;  // 0 is greedy
    float top_p;
    float log_min_p;
};

struct Chunk {
    float top;  // the highest score, to which the next two are relative
    float mass;
    float noisy;  // the highest scaled score plus noise,
    int token;    // who has it (NO_TOKEN if a logit nearby is not finite),
    float score;  // and that token's own score
};

struct Sample {
    const int* count;
    const Draw* draws;
    const float* logits;
    float* scores;  // after adjustments and mask: [draw][chunk][CHUNK]
    Chunk* chunks;
    int vocab_size;
    int* drawn;  // for a step that runs ahead, so always in the vocabulary
    int* drawn_on_host;
};

// Integers that order as the floats do.
INLINE u32 rank_of(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float value_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

// The highest bid has the highest value, and the lowest id among equals.
INLINE u64 bid_of(float value, int token) { return u64(rank_of(value)) << 32 | ~u32(token); }

INLINE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

INLINE float noise(const Draw& draw, int token) {
    u32 bits = mix(mix(token ^ u32(draw.noise_key)) + u32(draw.noise_key >> 32));
    return -logf(-logf(((bits >> 9) + 0.5f) / (1 << 23)));
}

INLINE float scaled(const Draw& draw, float score, float top) {
    if (score == top) return 0;  // which holds for a chunk that is all masked, too
    return draw.temperature > 0 ? (score - top) / draw.temperature : score - top;
}
