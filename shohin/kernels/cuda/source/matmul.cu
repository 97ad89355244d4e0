// Activations times packed weights, with the norm before and the bias, gate or residual after.
//
// Weights are unpacked in registers and multiplied on the tensor cores, so eight tokens cost what one does.
// Set by the host, beside the layout: a warp computes ROW_TILES x TOKEN_TILES tiles of results; a block has
// ROW_WARPS x COLUMN_WARPS warps; DEPTH tiles of weights and AHEAD quarters of operands are on their way at a time.
#include "tile.cuh"

constexpr int BLOCK_ROWS = ROW_WARPS * ROW_TILES * TILE_ROWS;
constexpr int BLOCK_TOKENS = TOKEN_TILES * TILE_TOKENS;
constexpr int FRAGMENTS = ROW_TILES * TOKEN_TILES;
static_assert(4 * DEPTH % AHEAD == 0 && THREADS >= BLOCK_TOKENS, "the tiling is impossible");

struct Matmul {
    const int* tokens;
    const char* weights;  // [row tile][column tile]
    const uint4* operands;
    int rows;
    int column_tiles;
    const float* squares;  // null without a norm
    int parts;
    float inverse_width;
    float epsilon;
    float gain_scale;  // what the gain was divided by, to keep operands within half precision
    const float* bias;
    const float* residual;
    int paired;          // even rows are gates, and odd rows what they gate
    const float* gates;  // from an earlier launch, where gate and up differ in layout
    int first_column;    // in the output, which several matrices may share
    int first_part;
    Output output;
};

// What the last stage needs, fetched while the first weights are on their way.
struct Finish {
    float biases[BLOCK_ROWS], gains[BLOCK_ROWS], token_scales[BLOCK_TOKENS];

    INLINE void load_constants(const Matmul& p) {
        for (int i = threadIdx.x; i < BLOCK_ROWS; i += THREADS) {
            int column = p.first_column + (min(int(blockIdx.x) * BLOCK_ROWS + i, p.rows - 1) >> p.paired);
            biases[i] = p.bias ? __ldg(p.bias + column) : 0;
            gains[i] = gain_of(p.output, column);
        }
    }

    INLINE void load_norms(const Matmul& p) {
        constexpr int SHARERS = THREADS / BLOCK_TOKENS < 32 ? THREADS / BLOCK_TOKENS : 32;
        int token = threadIdx.x / SHARERS;
        if (token >= BLOCK_TOKENS) return;
        float scale = 1, sum = 0;
        if (p.squares) {
            const float4* parts = (const float4*)(p.squares + (blockIdx.y * BLOCK_TOKENS + token) * p.parts);
            _Pragma("unroll 4") for (int i = threadIdx.x % SHARERS; i < p.parts / 4; i += SHARERS) {
                float4 four = parts[i];
                sum += four.x + four.y + four.z + four.w;
            }
            scale = p.gain_scale * rsqrtf(warp_sum<SHARERS>(sum) * p.inverse_width + p.epsilon);
        }
        if (threadIdx.x % SHARERS == 0) token_scales[token] = scale;
    }

    // Write the results of one tile of the block's rows and one tile of its tokens.
    INLINE void write(const Matmul& p, const float (&sums)[4], int row_tile, int token_tile, int tokens) const {
        int i = row_tile * TILE_ROWS + lane() / 4 * 2, row = blockIdx.x * BLOCK_ROWS + i;
        int column = p.first_column + (row >> p.paired);
        UNROLL for (int n = 0; n < 2; n++) {
            int j = token_tile * TILE_TOKENS + lane() % 4 * 2 + n, token = blockIdx.y * BLOCK_TOKENS + j;
            float values[2], squares = 0;
            UNROLL for (int r = 0; r < 2; r++) values[r] = sums[2 * r + n] * token_scales[j] + biases[i + r];
            if (p.paired) values[0] = silu(values[0]) * values[1];
            UNROLL for (int r = 0; r < 2; r++) {
                if (token >= tokens || row + r >= p.rows || r > 1 - p.paired) continue;
                if (p.gates) values[r] *= silu(p.gates[token * p.output.width + column + r]);
                emit(p.output, token, column + r, values[r], gains[i + r]);
                squares += values[r] * values[r];
            }
            if (!p.output.squares) continue;
            squares = warp_sum<32, 4>(squares);
            if (lane() < 4 && token < tokens && row < p.rows)
                p.output.squares[token * p.output.parts + p.first_part + row / TILE_ROWS] = squares;
        }
    }

    static INLINE float silu(float x) { return __fdividef(x, 1 + __expf(fminf(-x, 80))); }
};

// One warp's walk along its rows, over every COLUMN_WARPS-th tile.
struct Walk {
    const Matmul& p;
    int first_tile;
    bool has_token;
    const char* rows[ROW_TILES];
    Tile tiles[DEPTH][ROW_TILES];
    uint4 operands[AHEAD][TOKEN_TILES] = {};
    float sums[ROW_TILES][TOKEN_TILES][4] = {};

    INLINE Walk(const Matmul& p, int row_tile, int first_tile) : p(p), first_tile(first_tile) {
        UNROLL for (int m = 0; m < ROW_TILES; m++) {
            int within = min(row_tile + m, ceil_div(p.rows, TILE_ROWS) - 1);
            rows[m] = p.weights + u64(within) * p.column_tiles * TILE_BYTES;
        }
        UNROLL for (int d = 0; d < DEPTH; d++) load_weights(d, first_tile + d * COLUMN_WARPS);
    }

    INLINE void load_weights(int slot, int tile) {
        if (tile >= p.column_tiles) return;
        UNROLL for (int m = 0; m < ROW_TILES; m++) tiles[slot][m].load(rows[m] + tile * TILE_BYTES, lane());
    }

    // The operands that are `quarter` quarters of the walk past the start of `tile`.
    INLINE void load_operands(int tile, int quarter) {
        tile += quarter / 4 * COLUMN_WARPS;
        if (tile >= p.column_tiles || !has_token) return;
        UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
            const uint4* from = p.operands + ((blockIdx.y * TOKEN_TILES + n) * p.column_tiles + tile) * 128 + lane();
            operands[quarter % AHEAD][n] = from[quarter % 4 * 32];
        }
    }

    INLINE void start_operands(int tokens) {
        has_token = TOKEN_TILES > 1 || blockIdx.y * TILE_TOKENS + lane() / 4 < tokens;
        UNROLL for (int quarter = 0; quarter < AHEAD; quarter++) load_operands(first_tile, quarter);
    }

    INLINE void start_from_residual(int first_row, int tokens) {
        UNROLL for (int f = 0; f < FRAGMENTS; f++) UNROLL for (int i = 0; i < 4; i++) {
            int m = f / TOKEN_TILES, n = f % TOKEN_TILES, row = first_row + m * TILE_ROWS + lane() / 4 * 2 + i / 2;
            int token = blockIdx.y * BLOCK_TOKENS + n * TILE_TOKENS + lane() % 4 * 2 + i % 2;
            if (f % COLUMN_WARPS == first_tile && row < p.rows && token < tokens)
                sums[m][n][i] = p.residual[token * p.output.width + p.first_column + row];
        }
    }

    INLINE void multiply(const Tile (&weights)[ROW_TILES], const uint4 (&x)[TOKEN_TILES], int quarter) {
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int m = 0; m < ROW_TILES; m++) {
            const Tile& w = weights[m];
            int pair = quarter * 4 + half * 2;
            uint4 a = {w.weights(0, pair), w.weights(1, pair), w.weights(0, pair + 1), w.weights(1, pair + 1)};
            UNROLL for (int n = 0; n < TOKEN_TILES; n++)
                mma(sums[m][n], a, half ? x[n].z : x[n].x, half ? x[n].w : x[n].y);
        }
    }

    INLINE void run() {
        _Pragma("unroll 1") for (int tile = first_tile; tile < p.column_tiles; tile += DEPTH * COLUMN_WARPS) {
            UNROLL for (int d = 0; d < DEPTH; d++) {
                if (tile + d * COLUMN_WARPS >= p.column_tiles) break;
                UNROLL for (int quarter = 4 * d; quarter < 4 * d + 4; quarter++) {
                    multiply(tiles[d], operands[quarter % AHEAD], quarter % 4);
                    load_operands(tile, quarter + AHEAD);
                }
                load_weights(d, tile + (d + DEPTH) * COLUMN_WARPS);
            }
        }
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) matmul(const Matmul p) {
    __shared__ Finish finish;
    if (!LATE) let_next_kernel_start();
    int row_warp = warp() / COLUMN_WARPS, column_warp = warp() % COLUMN_WARPS;
    int row_tile = (blockIdx.x * ROW_WARPS + row_warp) * ROW_TILES;
    Walk walk(p, row_tile, column_warp);
    int tokens = __ldg(p.tokens);
    if (blockIdx.y * BLOCK_TOKENS >= tokens) return;
    if (PREFETCH && blockIdx.y == 0 && column_warp == 0 && p.column_tiles > DEPTH * COLUMN_WARPS) {
        UNROLL for (int m = 0; m < ROW_TILES; m++) prefetch(walk.rows[m], p.column_tiles * TILE_BYTES);
    }
    finish.load_constants(p);

    wait_for_earlier_kernels();
    if (LATE == 1) let_next_kernel_start();
    walk.start_operands(tokens);
    if (p.residual) walk.start_from_residual(row_tile * TILE_ROWS, tokens);
    finish.load_norms(p);
    walk.run();
    if (LATE == 2) let_next_kernel_start();

    // Results pass through shared memory, a few fragments at a time, to be added up and dealt out to the warps.
    constexpr int AT_A_TIME = FRAGMENTS * THREADS <= 2048 ? FRAGMENTS : 2048 / THREADS;
    __shared__ float4 shares[ROW_WARPS][AT_A_TIME][COLUMN_WARPS][32];
    UNROLL for (int first = 0; first < FRAGMENTS; first += AT_A_TIME) {
        if (first) __syncthreads();
        UNROLL for (int f = first; f < min(first + AT_A_TIME, FRAGMENTS); f++) {
            const float* sums = walk.sums[f / TOKEN_TILES][f % TOKEN_TILES];
            shares[row_warp][f - first][column_warp][lane()] = {sums[0], sums[1], sums[2], sums[3]};
        }
        __syncthreads();
        _Pragma("unroll 1") for (int f = first + column_warp; f < min(first + AT_A_TIME, FRAGMENTS); f += COLUMN_WARPS) {
            float sums[4] = {};
            UNROLL for (int other = 0; other < COLUMN_WARPS; other++) {
                float4 share = shares[row_warp][f - first][other][lane()];
                sums[0] += share.x, sums[1] += share.y, sums[2] += share.z, sums[3] += share.w;
            }
            finish.write(p, sums, row_warp * ROW_TILES + f / TOKEN_TILES, f % TOKEN_TILES, tokens);
        }
    }
}
