// Rows of a packed matrix. A block takes a token, and a thread 32 columns, which are one part of the squares.
#include "tile.cuh"

struct Embed {
    const int* tokens;
    const int* ids;  // ~n stands for the last step's n-th draw, which the host has yet to see
    const int* drawn;
    const char* weights;
    Output output;
};

KERNEL(THREADS, 1) embed(const Embed p) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int token = blockIdx.x, width = p.output.width;
    if (token >= *p.tokens) return;
    int row = p.ids[token] < 0 ? p.drawn[~p.ids[token]] : p.ids[token];
    const char* tiles = p.weights + u64(row / TILE_ROWS) * ceil_div(width, TILE_COLUMNS) * TILE_BYTES;

    for (int part = threadIdx.x; part < width / 32; part += THREADS) {
        Tile tile;
        tile.load(tiles + part / 4 * TILE_BYTES, row % TILE_ROWS / 2 * 4 + part % 4);
        float gains[32], squares = 0;
        UNROLL for (int i = 0; i < 32; i++) gains[i] = gain_of(p.output, part * 32 + i);
        UNROLL for (int i = 0; i < 32; i++) {
            float value = low_of((row % 2 ? tile.weights(1, i / 2) : tile.weights(0, i / 2)) >> i % 2 * 16);
            emit(p.output, token, part * 32 + i, value, gains[i]);
            squares += value * value;
        }
        if (p.output.squares) p.output.squares[token * p.output.parts + part] = squares;
    }
}
