// The bytes of a KV page, whose numbers kv.py defines. Set by the host: LAYERS, KV_HEADS and HEAD_SIZE.
//
// A page has the codes of all its heads, then their key offsets, value scales and key scales; at F16 the
// codes are the numbers and nothing follows. A head's keys, and then its values, come in slabs of 16 channels
// by 32 tokens, in which each lane finds the eight pairs that it hands to the tensor cores.
#include "common.cuh"

constexpr int PAGE_TOKENS = 32;
constexpr int PRECISION_MASK = 63;
constexpr int SLABS = HEAD_SIZE / 16;
constexpr int PAGE_HEADS = LAYERS * KV_HEADS;

struct Place {
    int slab, lane, pair, half;
};

// Keys are the second operand of q * k. Tokens are dealt so that lane 4g + t gets the scores of 8t to 8t + 7.
INLINE Place key_place(u32 token, u32 channel) {
    return {int(channel / 16), int((token / 8 * 2 + token % 2) * 4 + channel % 16 / 4),
            int(token % 8 / 2 * 2 + channel % 4 / 2), int(channel % 2)};
}

// Values are the first operand of their product with the shares, a channel to a row.
INLINE Place value_place(u32 token, u32 channel) {
    return {int(SLABS + channel / 16), int(channel % 8 * 4 + token / 8),
            int(token % 8 / 2 * 2 + channel % 16 / 8), int(token % 2)};
}

// Where one head of one layer of a page lies.
struct HeadParts {
    u32* codes;
    u16 *key_offsets, *value_scales, *key_scales;

    INLINE HeadParts(char* pool, u64 reference, int head, int bits) {
        char* page = pool + (reference & ~u64(PRECISION_MASK));
        u16* factors = (u16*)(page + PAGE_HEADS * code_bytes(bits));
        codes = (u32*)(page + head * code_bytes(bits));
        key_offsets = factors + head * HEAD_SIZE;
        value_scales = factors + PAGE_HEADS * HEAD_SIZE + head * PAGE_TOKENS;
        key_scales =
            factors + PAGE_HEADS * (HEAD_SIZE + PAGE_TOKENS) + head * (bits == 8 ? SLABS : HEAD_SIZE);
    }

    static INLINE int code_bytes(int bits) { return 2 * PAGE_TOKENS * HEAD_SIZE / 8 * bits; }
};

INLINE void prefetch_head(char* pool, u64 reference, int head) {
    int bits = 16 >> (reference & PRECISION_MASK);
    HeadParts parts(pool, reference, head, bits);
    prefetch((const char*)parts.codes, parts.code_bytes(bits));
    if (bits == 16) return;
    prefetch((const char*)parts.key_offsets, HEAD_SIZE * 2);
    prefetch((const char*)parts.value_scales, PAGE_TOKENS * 2);
    prefetch((const char*)(u64(parts.key_scales) & ~u64(15)), bits == 8 ? 16 : HEAD_SIZE * 2);
}

template <int BITS>
struct Head : HeadParts {
    static constexpr int PAIRS = 16 / BITS;  // in a word
    static constexpr int SLAB_WORDS = 16 * BITS;
    static constexpr int KEY_GROUP = BITS == 8 ? 16 : 1;
    static constexpr int VALUE_ZERO = 1 << (BITS - 1);

    INLINE Head(char* pool, u64 reference, int head) : HeadParts(pool, reference, head, BITS) {}

    // The 16 bits that hold a code. A lane's words lie together, up to four at a time.
    INLINE u16& unit(Place at) const {
        constexpr int RUN = BITS == 4 ? 2 : 4;
        int word = at.pair / PAIRS;
        return (
            (u16*)(codes + at.slab * SLAB_WORDS + (word / RUN * 32 + at.lane) * RUN + word % RUN))[at.half];
    }

    // This lane's codes in a slab, less `zero`, as half-precision pairs.
    INLINE void load(int slab, int zero, u32 (&pairs)[8]) const {
        const u32* from = codes + slab * SLAB_WORDS;
        u32 words[8];
        if constexpr (BITS == 4) {
            uint2 two = ((const uint2*)from)[lane()];
            words[0] = two.x, words[1] = two.y;
        } else {
            UNROLL for (int i = 0; i < BITS / 8; i++) {
                uint4 four = ((const uint4*)from)[i * 32 + lane()];
                words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z,
                          words[4 * i + 3] = four.w;
            }
        }
        UNROLL for (int i = 0; i < 8; i++) pairs[i] =
            BITS == 16 ? words[i] : integer_pair<BITS>(words[i / PAIRS], i % PAIRS, zero);
    }

    INLINE void load_keys(int slab, u32 (&pairs)[8]) const {
        load(slab, 0, pairs);
        if constexpr (BITS < 16) {
            uint2 offsets = ((const uint2*)key_offsets)[slab * 4 + lane() % 4], scales;
            if constexpr (KEY_GROUP == 1) scales = ((const uint2*)key_scales)[slab * 4 + lane() % 4];
            else scales.x = scales.y = key_scales[slab] * BOTH;
            UNROLL for (int i = 0; i < 8; i++) pairs[i] =
                pair_fma(pairs[i], i % 2 ? scales.y : scales.x, i % 2 ? offsets.y : offsets.x);
        }
    }

    INLINE void load_values(int slab, u32 (&pairs)[8]) const {
        load(SLABS + slab, VALUE_ZERO, pairs);
        if constexpr (BITS < 16) {
            uint4 four = ((const uint4*)value_scales)[lane() % 4];
            u32 scales[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 8; i++) pairs[i] = pair_mul(pairs[i], scales[i / 2]);
        }
    }
};

// Call `use` with a head of whichever precision the page has.
template <typename Use>
INLINE void with_head(char* pool, u64 reference, int head, Use use) {
    int precision = reference & PRECISION_MASK;
    if (precision == 0) use(Head<16>(pool, reference, head));
    else if (precision == 1) use(Head<8>(pool, reference, head));
    else use(Head<4>(pool, reference, head));
}
