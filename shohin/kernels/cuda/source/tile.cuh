// One lane's share of a tile of 16 x 128 weights, for any layout. tiles.py describes the bytes.
//
// Set by the host: CODING, LOW_BITS and HIGH_BITS (the planes), STEP, ZERO, SCALES (to a row of a tile),
// GROUP, HAS_OFFSETS, and LEVELS_0 to LEVELS_3 (the nonlinear levels plus 128, a byte each).
#include "activations.cuh"

enum Coding { INTEGER, NONLINEAR, E4M3, E5M2, F16 };

constexpr int TILE_ROWS = 16;
constexpr int FACTOR_KINDS = HAS_OFFSETS ? 2 : 1;
constexpr int PLANE_BYTES = (LOW_BITS + HIGH_BITS) * 256;
constexpr int SCALE_BYTES = SCALES * TILE_ROWS * 2;
constexpr int SUB_SCALE_BYTES = GROUP == 16 ? 128 : GROUP == 32 ? 64 : 0;
constexpr int TILE_BYTES = PLANE_BYTES + FACTOR_KINDS * (SCALE_BYTES + SUB_SCALE_BYTES);
constexpr bool SIGNS_ONLY = CODING == INTEGER && LOW_BITS == 1 && STEP == 2 && ZERO == 1 && !HAS_OFFSETS;

// A byte b, written under the high byte of 1024 in half precision, is the number 1024 + b.
INLINE u32 from_biased_bytes(u32 bytes, u32 selector) {
    return pair_sub(__byte_perm(bytes, 0x64, selector), (0x6400 + 128) * BOTH);
}

// The codes of 2 x 32 weights, WIDTH bits of each.
template <int WIDTH>
struct Plane {
    static constexpr int PAIRS = 16 / WIDTH;  // in a word
    static constexpr u32 MASK = ((1u << WIDTH) - 1) * BOTH;
    u32 words[2 * WIDTH];

    INLINE void load(const char* plane, int lane) {
        if constexpr (WIDTH == 1) {
            uint2 both = __ldg((const uint2*)plane + lane);
            words[0] = both.x, words[1] = both.y;
        } else {
            UNROLL for (int i = 0; i < WIDTH / 2; i++) {
                uint4 four = __ldg((const uint4*)plane + i * 32 + lane);
                words[4 * i] = four.x, words[4 * i + 1] = four.y;
                words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
            }
        }
    }

    INLINE u32 word(int row, int pair) const { return words[pair / PAIRS * 2 + row]; }
    INLINE u32 codes(int row, int pair) const { return word(row, pair) >> pair % PAIRS * WIDTH & MASK; }
};

// Lane 4g + t holds columns 32t to 32t + 31 of rows 2g and 2g + 1.
struct Tile {
    Plane<LOW_BITS> low;
    Plane<HIGH_BITS ? HIGH_BITS : 1> high;
    u32 factors[FACTOR_KINDS];  // the scales of both rows, then their offsets
    u32 sub_factors[FACTOR_KINDS];

    INLINE void load(const char* tile, int lane) {
        low.load(tile, lane);
        if constexpr (HIGH_BITS > 0) high.load(tile + LOW_BITS * 256, lane);
        UNROLL for (int kind = 0; kind < FACTOR_KINDS; kind++) {
            const char* scales = tile + PLANE_BYTES + kind * (SCALE_BYTES + SUB_SCALE_BYTES);
            if constexpr (SCALES > 0) factors[kind] = __ldg((const u32*)scales + lane * SCALES / 4);
            if constexpr (GROUP == 16) sub_factors[kind] = __ldg((const u32*)(scales + SCALE_BYTES) + lane);
            if constexpr (GROUP == 32) sub_factors[kind] = __ldg((const u16*)(scales + SCALE_BYTES) + lane);
        }
    }

    // Columns 2 * pair and 2 * pair + 1 of the lane's first or second row. Both arguments must be constants.
    INLINE u32 weights(int row, int pair) const {
        if constexpr (SCALES == 0) return levels(row, pair);
        u32 scale = factor(0, row, pair);
        if constexpr (SIGNS_ONLY)
            return and_xor(low.word(row, pair) << (15 - pair), 0x8000 * BOTH, scale ^ 0x8000 * BOTH);
        if constexpr (HAS_OFFSETS)
            return pair_fma(levels(row, pair), scale, factor(FACTOR_KINDS - 1, row, pair));
        return pair_mul(levels(row, pair), scale);
    }

    INLINE u32 factor(int kind, int row, int pair) const {
        u32 both = factors[kind];
        if constexpr (GROUP > 0)
            both = pair_mul(both,
                            from_biased_bytes(sub_factors[kind], GROUP == 16 && pair >= 8 ? 0x4342 : 0x4140));
        return __byte_perm(both, 0, row ? 0x3232 : 0x1010);
    }

    INLINE u32 levels(int row, int pair) const {
        u32 codes = low.codes(row, pair);
        if constexpr (CODING == F16) return codes;
        if constexpr (CODING == E5M2) return codes << 8;
        if constexpr (CODING == E4M3)  // the sign moves up a bit, and a factor of 256 mends the exponent
            return pair_mul((codes + (codes & 0x80 * BOTH)) << 7, 0x5c00 * BOTH);
        if constexpr (CODING == NONLINEAR) {
            u32 nibbles = codes | codes >> 12;
            u32 below = __byte_perm(LEVELS_0, LEVELS_1, nibbles & 0x77);
            u32 above = __byte_perm(LEVELS_2, LEVELS_3, nibbles & 0x77);
            return from_biased_bytes(__byte_perm(below, above, 0x10 | (nibbles & 0x88) >> 1), 0x4140);
        }
        constexpr int LESS = STEP == 1 ? ZERO : 0;
        u32 integers;
        if constexpr (HIGH_BITS == 0)
            integers = integer_pair<LOW_BITS>(low.word(row, pair), pair % low.PAIRS, LESS);
        else integers = integer_pair<8>(codes | high.codes(row, pair) << LOW_BITS, 0, LESS);
        return STEP == 1 ? integers : pair_fma(integers, twice(STEP), twice(-ZERO));
    }
};
