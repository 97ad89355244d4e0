// Rows of a packed matrix. A block takes a token. Set by the host, beside the layout: TABLE_ROTATION.
#include "tile.cuh"

constexpr int GIVEN = -0x7fffffff - 1;  // in place of an id, where the host has written the values itself

struct Embed {
    const int* tokens;
    const int* ids;  // ~n stands for the last step's n-th draw, which the host has yet to see
    const int* drawn;
    const char* weights;
    const float* signs;  // of the table's rotation, normalised
    Output output;
};

INLINE void look_up(const Embed& p, int token, int row) {
    int width = p.output.width;
    const char* tiles = p.weights + u64(row / TILE_ROWS) * ceil_div(width, TILE_COLUMNS) * TILE_BYTES;
    for (int part = threadIdx.x; part < width / 32; part += THREADS) {
        Tile tile;
        tile.load(tiles + part / 4 * TILE_BYTES, row % TILE_ROWS / 2 * 4 + part % 4);
        float2* into = (float2*)(p.output.values + u64(token) * width) + part * 16;
        UNROLL for (int pair = 0; pair < 16; pair++) {
            u32 both = row % 2 ? tile.weights(1, pair) : tile.weights(0, pair);
            into[pair] = {low_of(both), low_of(both >> 16)};
        }
    }
    __syncthreads();
    if constexpr (TABLE_ROTATION > 0) {
        Unit<TABLE_ROTATION> unit;
        for (int index = warp(); index * unit.COLUMNS < width; index += WARPS) {
            unit.load(p.output, token, index);
            unit.transform();
            unit.multiply(p.signs);
            unit.store_values(p.output.values);
        }
        __syncthreads();
    }
}

KERNEL(THREADS, 1) embed(const Embed p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int token = blockIdx.x;
    if (token >= *p.tokens) return;
    if (int id = p.ids[token]; id != GIVEN) look_up(p, token, id < 0 ? p.drawn[~id] : id);
    emit_all(p.output, token, p.output.values + u64(token) * p.output.width);
}
