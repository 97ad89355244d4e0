// How activations pass from one kernel to the next.
//
// No kernel normalises its input. The kernel that writes a tensor multiplies it by the gain of the norm to
// come and leaves partial sums of squares; the product that follows divides its results by their root.
#include "common.cuh"

constexpr int TILE_COLUMNS = 128;
constexpr int TILE_TOKENS = 8;
constexpr int SLAB_TILES = 8, SLAB_TOKENS = SLAB_TILES * TILE_TOKENS;

// The forms in which a tensor is wanted; the pointers to the others are null.
struct Output {
    float* values;         // [token][width]
    u16* operands;         // halves, in the order of `operand_index`
    const float* gain;     // of the operands
    float* squares;        // [token][parts]
    char* finished;        // operands as finishing.cuh makes them of the values
    const float* factors;  // of those: the gain times the rotation's signs, normalised
    int* tallies;          // [token][unit]: the values handed in, zero between tensors
    int width;
    int parts;     // a multiple of 4; those never written stay zero
    int in_slabs;  // whether halves are for `GroupProduct`
};

// Operands lie as the tensor cores take them. Lane 4g + t of a warp has columns 32t to 32t + 31 of a tile for
// token g, in four quarters of 16 bytes, and the warp reads a quarter as 512 bytes in a row. Hopper's read a
// slab of tiles by themselves, in which each of a lane's 16 pairs lies beside those of the other lanes.
INLINE u32 operand_index(const Output& output, u32 token, u32 column) {
    u32 lane = token % TILE_TOKENS * 4 + column % TILE_COLUMNS / 32,
        across = ceil_div(output.width, TILE_COLUMNS);
    if (output.in_slabs) {
        u32 tile = (token / SLAB_TOKENS * across + column / TILE_COLUMNS) * SLAB_TILES +
                   token / TILE_TOKENS % SLAB_TILES;
        return ((tile * 16 + column % 32 / 2) * 32 + lane) * 2 + column % 2;
    }
    u32 tile = token / TILE_TOKENS * across + column / TILE_COLUMNS;
    return ((tile * 4 + column % 32 / 8) * 32 + lane) * 8 + column % 8;
}

// All 16 pairs of a lane.
INLINE void store_operands(const Output& output, int token, int column, const u32* pairs) {
    u32* to = (u32*)(output.operands + operand_index(output, token, column));
    if (output.in_slabs) {
        UNROLL for (int i = 0; i < 16; i++) to[32 * i] = pairs[i];
    } else {
        UNROLL for (int i = 0; i < 16; i += 4)
            *(uint4*)(to + 32 * i) = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    }
}

INLINE float gain_of(const Output& output, int column) {
    return output.gain ? __ldg(output.gain + column) : 1;
}

INLINE void emit(const Output& output, int token, int column, float value, float gain) {
    if (output.values) output.values[u64(token) * output.width + column] = value;
    if (output.operands) output.operands[operand_index(output, token, column)] = half_of(value * gain);
}
