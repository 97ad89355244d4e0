// How activations pass from one kernel to the next.
//
// No kernel normalises its input. The kernel that writes a tensor multiplies it by the gain of the norm to
// come and leaves partial sums of squares; the product that follows divides its results by their root.
#include "common.cuh"

constexpr int TILE_COLUMNS = 128;
constexpr int TILE_TOKENS = 8;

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
    int parts;  // a multiple of 4; those never written stay zero
};

// Operands lie as the tensor cores take them. Lane 4g + t of a warp has columns 32t to 32t + 31 of a tile for
// token g, in four quarters of 16 bytes, and the warp reads a quarter as 512 bytes in a row.
INLINE u32 operand_index(int token, int column, int width) {
    u32 g = u32(token) % TILE_TOKENS, c = u32(column) % TILE_COLUMNS;
    u32 tile = u32(token) / TILE_TOKENS * ceil_div(width, TILE_COLUMNS) + u32(column) / TILE_COLUMNS;
    return ((tile * 4 + c % 32 / 8) * 32 + g * 4 + c / 32) * 8 + c % 8;
}

INLINE float gain_of(const Output& output, int column) {
    return output.gain ? __ldg(output.gain + column) : 1;
}

INLINE void emit(const Output& output, int token, int column, float value, float gain) {
    if (output.values) output.values[u64(token) * output.width + column] = value;
    if (output.operands) output.operands[operand_index(token, column, output.width)] = half_of(value * gain);
}
