// Activations times packed weights, with the norm before and the bias, gate or residual after.
//
// Weights are unpacked in registers. Set by the host, beside the layout and the PRODUCT: a warp computes
// ROW_TILES x TOKEN_TILES fragments of results; a block has ROW_WARPS x COLUMN_WARPS warps; and DEPTH tiles
// of weights are on their way at a time.
//
// The columns are cut into CHAINS stretches. Each is summed from zero, and those sums are added in order. So
// tilings with as many chains give the same bits, whether warps share the chains out or one takes them all.
#include "epilogue.cuh"

constexpr int OWN_CHAINS = CHAINS / COLUMN_WARPS;
static_assert(THREADS >= BLOCK_TOKENS && (OWN_CHAINS == 1 || COLUMN_WARPS * DEPTH == 1),
              "the tiling is impossible");

INLINE int first_tile(const Matmul& p, int chain) { return chain * p.column_tiles / CHAINS; }

// One warp's walk along its rows.
struct Walk {
    int steps;                       // still to take
    const char* weights[ROW_TILES];  // at the tile of the next step
    Tiles tiles[DEPTH];
    float sums[FRAGMENTS][4] = {};

    INLINE Walk(const Matmul& p, int row_tile, int chain) {
        steps = first_tile(p, chain + OWN_CHAINS) - first_tile(p, chain);
        UNROLL for (int m = 0; m < ROW_TILES; m++) {
            int within = min(row_tile + m, ceil_div(p.rows, TILE_ROWS) - 1);
            weights[m] = p.weights + u64(within * p.column_tiles + first_tile(p, chain)) * TILE_BYTES;
        }
        UNROLL for (int step = 0; step < DEPTH; step++) load_weights(step);
    }

    INLINE void load_weights(int step) {
        if (step >= steps) return;
        UNROLL for (int m = 0; m < ROW_TILES; m++)
            tiles[step % DEPTH][m].load(weights[m] + step * TILE_BYTES, lane());
    }

    INLINE void run(const Matmul& p, PRODUCT& product) {
        ROLLED for (int chain = 1; chain <= OWN_CHAINS; chain++) {
            int later_steps = OWN_CHAINS == 1 ? 0 : p.column_tiles - first_tile(p, chain);
            ROLLED for (; steps > later_steps; steps -= DEPTH) {
                UNROLL for (int step = 0; step < DEPTH; step++) {
                    if (step >= steps) break;
                    product.multiply(tiles[step], step, steps);
                    load_weights(step + DEPTH);
                }
                UNROLL for (int m = 0; m < ROW_TILES; m++) weights[m] += DEPTH * TILE_BYTES;
                product.advance();
            }
            UNROLL for (int f = 0; f < FRAGMENTS; f++)
                UNROLL for (int i = 0; i < 4; i++)
                    sums[f][i] = OWN_CHAINS == 1 ? product.take(f, i) : sums[f][i] + product.take(f, i);
        }
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) matmul(const Matmul p) {
    __shared__ Staging staging;
    let_next_kernel_start();
    int chain = warp() % COLUMN_WARPS;
    Walk walk(p, (blockIdx.x * ROW_WARPS + warp() / COLUMN_WARPS) * ROW_TILES, chain);
    Epilogue epilogue{p, staging, __ldg(p.tokens)};
    if (blockIdx.y * BLOCK_TOKENS >= epilogue.tokens) return;
    if (blockIdx.y == 0 && chain == 0 && p.column_tiles > DEPTH * COLUMN_WARPS) {
        UNROLL for (int m = 0; m < ROW_TILES; m++) prefetch(walk.weights[m], p.column_tiles * TILE_BYTES);
    }
    PRODUCT product(p.operands, p.column_tiles, first_tile(p, chain), epilogue.tokens);
    epilogue.load_constants();

    wait_for_earlier_kernels();
    product.start(walk.steps);
    epilogue.load_residuals();
    epilogue.load_norms();
    walk.run(p, product);
    epilogue.run(walk.sums);
}
