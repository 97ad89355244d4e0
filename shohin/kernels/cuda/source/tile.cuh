// One lane's share of a tile of 16 x 128 weights, for any layout. tiles.py describes the bytes.
//
// Set by the host: CODING, LOW_BITS and HIGH_BITS (the planes), STEP, ZERO, SCALES (to a row of a tile),
// GROUP, HAS_OFFSETS, and LEVELS_0 to LEVELS_3 (the nonlinear levels plus 128, a byte each).
#include "finishing.cuh"

enum Coding { INTEGER, NONLINEAR, TRITS, E4M3, E5M2, F16 };

constexpr int TILE_ROWS = 16;
constexpr int FACTOR_KINDS = HAS_OFFSETS ? 2 : 1;
constexpr int PLANE_BYTES = CODING == TRITS ? 13 * 32 : (LOW_BITS + HIGH_BITS) * 256;
constexpr int SCALE_BYTES = SCALES * TILE_ROWS * 2;
constexpr int SUB_SCALE_BYTES = GROUP == 16 ? 128 : GROUP == 32 ? 64 : 0;
constexpr int TILE_BYTES = PLANE_BYTES + FACTOR_KINDS * (SCALE_BYTES + SUB_SCALE_BYTES);
constexpr bool SIGNS_ONLY = CODING == INTEGER && LOW_BITS == 1 && STEP == 2 && ZERO == 1 && !HAS_OFFSETS;

// A byte b, written under the high byte of 1024 in half precision, is the number 1024 + b.
INLINE u32 from_biased_bytes(u32 bytes, u32 selector) {
    return pair_sub(__byte_perm(bytes, 0x64, selector), (0x6400 + 128) * BOTH);
}

// The nonlinear levels of four codes, plus 128.
INLINE u32 biased_levels(u32 nibbles) {
    u32 below = __byte_perm(LEVELS_0, LEVELS_1, nibbles & 0x7777);
    if constexpr (LOW_BITS + HIGH_BITS < 4) return below;
    u32 above = __byte_perm(LEVELS_2, LEVELS_3, nibbles & 0x7777);
    return __byte_perm(below, above, 0x3210 | (nibbles & 0x8888) >> 1);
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

    // Four codes, a byte each, in the order of the index-th word of byte operands.
    INLINE u32 bytes(int row, int index) const {
        int pair = first_pair(index);
        if constexpr (WIDTH == 1) {  // four words share `spread`
            u32 eight = word(row, 0) >> pair / 8 * 8,
                spread = (eight & 0xf * BOTH) | (eight << 4 & 0xf00 * BOTH);
            return spread >> pair % 4 & EACH_BYTE;
        }
        if constexpr (WIDTH == 2) return word(row, pair) >> pair % 4 * 2 & 3 * EACH_BYTE;
        return codes(row, pair) | codes(row, pair + 4) << 8;
    }
};

// The same in base 3, as [word][lane] and then [lane]. Bytes r and r + 2 of word w have row r's even and odd
// columns of pairs 5w to 5w + 4. The thirteenth byte has column 30 of both rows, and then column 31.
struct Trits {
    static constexpr u32 FRACTIONS = 0xff * BOTH;
    u32 words[3], last;

    INLINE void load(const char* plane, int lane) {
        UNROLL for (int i = 0; i < 3; i++) words[i] = __ldg((const u32*)plane + i * 32 + lane);
        last = __ldg((const u8*)plane + 3 * 128 + lane);
    }

    // The pair's codes are in the odd bytes, above what remains of their fractions.
    INLINE u32 tripled(int row, int pair) const {
        u32 fractions = pair < 15 ? words[pair / 5] >> 8 * row : last * (1 + (9 << 16));
        UNROLL for (int digit = 0; digit < 5; digit++)
            if (digit <= (pair < 15 ? pair % 5 : row)) fractions = (fractions & FRACTIONS) * 3;
        return fractions;
    }

    INLINE u32 bytes(int row, int index) const {
        return __byte_perm(tripled(row, first_pair(index)), tripled(row, first_pair(index) + 4), 0x7351);
    }
};

// Lane 4g + t holds columns 32t to 32t + 31 of rows 2g and 2g + 1.
struct Tile {
    Plane<LOW_BITS> low;
    Plane<HIGH_BITS ? HIGH_BITS : 1> high;
    Trits trits;
    u32 factors[FACTOR_KINDS];  // the scales of both rows, then their offsets
    u32 sub_factors[FACTOR_KINDS];

    INLINE void load(const char* tile, int lane) {
        if constexpr (CODING == TRITS) trits.load(tile, lane);
        else low.load(tile, lane);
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

    // The k-th of the eight first operands of `mma` that a tile makes.
    INLINE uint4 fragment(int k) const {
        return {weights(0, 2 * k), weights(1, 2 * k), weights(0, 2 * k + 1), weights(1, 2 * k + 1)};
    }

    INLINE u32 factor(int kind, int row, int pair) const {
        u32 both = factors[kind];
        if constexpr (GROUP > 0)
            both = pair_mul(both,
                            from_biased_bytes(sub_factors[kind], GROUP == 16 && pair >= 8 ? 0x4342 : 0x4140));
        return __byte_perm(both, 0, row ? 0x3232 : 0x1010);
    }

    INLINE u32 levels(int row, int pair) const {
        if constexpr (CODING == TRITS) return placed_pair<2>(trits.tripled(row, pair), 8, ZERO);
        u32 codes = low.codes(row, pair);
        if constexpr (HIGH_BITS > 0) codes |= high.codes(row, pair) << LOW_BITS;
        if constexpr (CODING == F16) return codes;
        if constexpr (CODING == E5M2) return codes << 8;
        if constexpr (CODING == E4M3)  // the sign moves up a bit, and a factor of 256 mends the exponent
            return pair_mul((codes + (codes & 0x80 * BOTH)) << 7, 0x5c00 * BOTH);
        if constexpr (CODING == NONLINEAR)
            return from_biased_bytes(biased_levels(codes | codes >> 12), 0x4140);
        constexpr int LESS = STEP == 1 ? ZERO : 0;
        u32 integers;
        if constexpr (HIGH_BITS == 0)
            integers = integer_pair<LOW_BITS>(low.word(row, pair), pair % low.PAIRS, LESS);
        else integers = integer_pair<8>(codes, 0, LESS);
        return STEP == 1 ? integers : pair_fma(integers, twice(STEP), twice(-ZERO));
    }

    // Four levels as signed bytes, which the host has seen that they fit, to meet that word of byte operands.
    INLINE u32 bytes(int row, int word) const {
        u32 codes = CODING == TRITS ? trits.bytes(row, word) : low.bytes(row, word);
        if constexpr (HIGH_BITS > 0) codes |= high.bytes(row, word) << LOW_BITS;
        u32 biased = CODING == NONLINEAR ? biased_levels(__byte_perm(codes | codes >> 4, 0, 0x4420))
                                         : codes * STEP + (128 - ZERO) * EACH_BYTE;
        return biased ^ 128 * EACH_BYTE;
    }

    // The scale of those four, or their offset.
    INLINE float float_factor(int kind, int row, int word) const {
        float factor = low_of(factors[kind] >> 16 * row);
        if constexpr (GROUP == 0) return factor;
        return factor * (int(sub_factors[kind] >> 8 * (GROUP == 16 ? word / 4 * 2 + row : row) & 0xff) - 128);
    }
};
