// Operands that no one thread can write: those that are rotated, rounded to bytes, or both.
//
// A row is cut into units, each a block of the rotation or else a tile. Whoever writes some of a unit's
// values hands them in, and the warp that hands in the last of them finishes the unit. So it needs no launch
// of its own. Set by the host: ROTATION (its block size, or 0) and BYTE_GROUP (the columns that share a
// scale, or 0 for halves).
#include "activations.cuh"

constexpr bool FINISHES = ROTATION > 0 || BYTE_GROUP > 0;

// A tile of bytes has [half][lane 4g + t][4 words], and then scales as [token][group]. Of the lane's 16 pairs
// of columns, word w has pair `first_pair(w)` in its even bytes and the fourth pair from that in its odd
// ones.
template <int GROUP_COLUMNS>
constexpr int BYTE_TILE_QUADS = 64 + 2 * TILE_COLUMNS / GROUP_COLUMNS;  // of words
INLINE constexpr int first_pair(int word) { return word / 4 * 8 + word % 4; }

// One unit in a warp's registers. A lane has four neighbouring columns of each tile.
template <int BLOCK>
struct Unit {
    static constexpr int TILES = BLOCK > TILE_COLUMNS ? BLOCK / TILE_COLUMNS : 1;
    static constexpr int COLUMNS = TILES * TILE_COLUMNS;
    int token, first, width;
    float x[4 * TILES];

    INLINE int column(int tile) const { return first + tile * TILE_COLUMNS + lane() * 4; }

    INLINE void load(const Output& output, int of_token, int index) {
        token = of_token, first = index * COLUMNS, width = output.width;
        UNROLL for (int i = 0; i < TILES; i++) {
            float4 four = {};  // from L2, as this multiprocessor's own cache may have older values
            if (column(i) < width)
                four = __ldcg((const float4*)(output.values + u64(token) * width + column(i)));
            x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
        }
    }

    INLINE void multiply(const float* factors) {
        UNROLL for (int i = 0; i < TILES; i++)
            if (factors && column(i) < width) {
                float4 four = __ldg((const float4*)(factors + column(i)));
                x[4 * i] *= four.x, x[4 * i + 1] *= four.y, x[4 * i + 2] *= four.z, x[4 * i + 3] *= four.w;
            }
    }

    // The Walsh-Hadamard transform of each block, not normalised.
    INLINE void transform() {
        UNROLL for (int gap = 1; gap < BLOCK; gap *= 2)
            UNROLL for (int i = 0; i < 4 * TILES; i++) {
                if (gap >= 4 && gap < TILE_COLUMNS) {
                    x[i] = __shfl_xor_sync(ALL_LANES, x[i], gap / 4) + (lane() & gap / 4 ? -x[i] : x[i]);
                } else if (int apart = gap < 4 ? gap : gap / 32; !(i & apart)) {
                    float low = x[i], high = x[i | apart];
                    x[i] = low + high, x[i | apart] = low - high;
                }
            }
    }

    INLINE void store_values(float* values) const {
        UNROLL for (int i = 0; i < TILES; i++)
            if (column(i) < width)
                *(float4*)(values + u64(token) * width + column(i)) = {x[4 * i], x[4 * i + 1], x[4 * i + 2],
                                                                       x[4 * i + 3]};
    }

    INLINE void store_halves(const Output& output) const {
        UNROLL for (int i = 0; i < 4 * TILES; i += 2)
            *(u32*)((u16*)output.finished + operand_index(output, token, column(i / 4) + i % 4)) =
                half_of(x[i]) | u32(half_of(x[i + 1])) << 16;
    }

    template <int GROUP_COLUMNS>
    INLINE void store_bytes(u32* operands) const {
        constexpr int LANES = GROUP_COLUMNS / 4, TILE_WORDS = 4 * BYTE_TILE_QUADS<GROUP_COLUMNS>;
        UNROLL for (int i = 0; i < TILES; i++) {
            u32 bits = 0, own = 0;  // compared as integers, among which NaN is the greatest
            UNROLL for (int j = 0; j < 4; j++) bits = max(bits, __float_as_uint(x[4 * i + j]) & 0x7fffffff);
            float peak = __uint_as_float(warp_max<LANES>(bits)),
                  inverse = __fdividef(127, fmaxf(peak, 1e-30f));
            UNROLL for (int j = 0; j < 4; j++)
                own |= (__float2int_rn(x[4 * i + j] * inverse) & 0xff) << (j % 2 * 16 + j / 2 * 8);
            u32 other = __shfl_xor_sync(ALL_LANES, own, 2);

            int g = token % TILE_TOKENS, index = first / TILE_COLUMNS + i;
            u32* tile = operands + (token / TILE_TOKENS * ceil_div(width, TILE_COLUMNS) + index) * TILE_WORDS;
            tile[(lane() / 4 % 2 * 32 + g * 4 + lane() / 8) * 4 + lane() % 2 * 2 + lane() / 2 % 2] =
                lane() & 2 ? __byte_perm(other, own, 0x7351) : __byte_perm(own, other, 0x6240);
            float scale = peak * (1.0f / 127) + peak * 0;  // which makes NaN of an infinity
            if (lane() % LANES == 0) tile[256 + (g * 32 + lane()) / LANES] = __float_as_uint(scale);
        }
    }

    INLINE void finish(const Output& output) {
        multiply(output.factors);
        transform();
        if constexpr (BYTE_GROUP > 0) store_bytes<BYTE_GROUP>((u32*)output.finished);
        else store_halves(output);
    }
};

using OutputUnit = Unit<ROTATION>;

// Finish the unit of each lane whose bit is set. Small units go several at a time, so that their loads
// overlap.
INLINE void finish_units(const Output& output, u32 lanes, int token, int index) {
    constexpr int AT_ONCE = OutputUnit::TILES == 1 ? 4 : 1;
    for (int owner = 0; lanes;) {
        OutputUnit units[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (lanes) owner = __ffs(lanes) - 1, lanes &= lanes - 1;  // or else the last one again
            units[i].load(output, __shfl_sync(ALL_LANES, token, owner), __shfl_sync(ALL_LANES, index, owner));
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) units[i].finish(output);
    }
}

// Each lane of a warp names some values of one token, or none. A barrier has come since they were written.
INLINE void hand_in(const Output& output, int token, int column, int count) {
    constexpr int COLUMNS = OutputUnit::COLUMNS;
    for (int end = column + count; __ballot_sync(ALL_LANES, column < end);) {
        int index = column / COLUMNS, some = min(end, (index + 1) * COLUMNS) - column;
        int* tally = output.tallies + token * ceil_div(output.width, COLUMNS) + index;
        __threadfence();
        bool last = some > 0 && atomicAdd(tally, some) + some == min(COLUMNS, output.width - index * COLUMNS);
        if (last) *tally = 0;
        __threadfence();
        finish_units(output, __ballot_sync(ALL_LANES, last), token, index);
        column += some;
    }
}

// A whole block writes one row in every form. A warp takes 32 columns at a time, which are one part of the
// squares.
INLINE void emit_all(const Output& output, int token, const float* row) {
    for (int column = threadIdx.x; column < output.width; column += THREADS) {
        float value = row[column], squares = warp_sum(value * value);
        emit(output, token, column, value, gain_of(output, column));
        if (output.squares && lane() == 0) output.squares[token * output.parts + column / 32] = squares;
    }
    if constexpr (FINISHES) {
        __syncthreads();
        for (int index = warp(); index * OutputUnit::COLUMNS < output.width; index += WARPS) {
            OutputUnit unit;
            unit.load(output, token, index);
            unit.finish(output);
        }
    }
}
