// Activations times packed weights, with the norm before and the bias, gate or residual after.
//
// Weights are unpacked in registers and multiplied on the tensor cores, so eight tokens cost what one does.
// Set by the host, beside the layout: a warp computes ROW_TILES x TOKEN_TILES fragments of results; a block
// has ROW_WARPS x COLUMN_WARPS warps; and DEPTH tiles of weights and AHEAD quarters of operands are on their
// way at a time.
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

// One warp's walk along its rows, over every COLUMN_WARPS-th tile.
struct Walk {
    int steps;  // still to take
    bool has_token;
    const char* weights[ROW_TILES];  // at the tile of the next step
    const uint4* operands;
    int operand_pitch;
    Tile tiles[DEPTH][ROW_TILES];
    uint4 quarters[AHEAD][TOKEN_TILES] = {};
    float sums[TOKEN_TILES * ROW_TILES][4] = {};

    INLINE Walk(const Matmul& p, int row_tile) {
        int first = warp() % COLUMN_WARPS;
        steps = ceil_div(p.column_tiles - first, COLUMN_WARPS);
        UNROLL for (int m = 0; m < ROW_TILES; m++) {
            int within = min(row_tile + m, ceil_div(p.rows, TILE_ROWS) - 1);
            weights[m] = p.weights + u64(within * p.column_tiles + first) * TILE_BYTES;
        }
        operand_pitch = p.column_tiles * 128;
        operands = p.operands + (blockIdx.y * TOKEN_TILES * operand_pitch + first * 128 + lane());
        UNROLL for (int step = 0; step < DEPTH; step++) load_weights(step);
    }

    INLINE void load_weights(int step) {
        if (step >= steps) return;
        UNROLL for (int m = 0; m < ROW_TILES; m++) tiles[step % DEPTH][m].load(
            weights[m] + step * COLUMN_WARPS * TILE_BYTES, lane());
    }

    INLINE void load_operands(int quarter) {
        if (quarter / 4 >= steps || !has_token) return;
        UNROLL for (int n = 0; n < TOKEN_TILES; n++) quarters[quarter % AHEAD][n] =
            (operands + n * operand_pitch)[(quarter / 4 * COLUMN_WARPS * 4 + quarter % 4) * 32];
    }

    INLINE void multiply(int quarter) {
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int m = 0; m < ROW_TILES; m++) {
            const Tile& w = tiles[quarter / 4][m];
            int pair = quarter % 4 * 4 + half * 2;
            uint4 a = {w.weights(0, pair), w.weights(1, pair), w.weights(0, pair + 1),
                       w.weights(1, pair + 1)};
            UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
                const uint4& x = quarters[quarter % AHEAD][n];
                mma(sums[n * ROW_TILES + m], a, half ? x.z : x.x, half ? x.w : x.y);
            }
        }
    }

    INLINE void run() {
        ROLLED for (; steps > 0; steps -= DEPTH) {
            UNROLL for (int step = 0; step < DEPTH; step++) {
                if (step >= steps) break;
                UNROLL for (int quarter = 4 * step; quarter < 4 * step + 4; quarter++) {
                    multiply(quarter);
                    load_operands(quarter + AHEAD);
                }
                load_weights(step + DEPTH);
            }
            UNROLL for (int m = 0; m < ROW_TILES; m++) weights[m] += DEPTH * COLUMN_WARPS * TILE_BYTES;
            operands += DEPTH * COLUMN_WARPS * 128;
        }
    }
};

// Sums pass through shared memory, ROUND fragments at a time, to be added up and dealt out afresh: a warp
// then takes half a fragment at a time, and a lane two neighbouring rows for one token.
constexpr int ROUND_LIMIT = COLUMN_WARPS == 1 ? 4 : 2048 / THREADS;
constexpr int ROUND = FRAGMENTS < ROUND_LIMIT ? FRAGMENTS : ROUND_LIMIT;
constexpr int TURNS = (2 * ROUND + COLUMN_WARPS - 1) / COLUMN_WARPS;
static_assert(FRAGMENTS % ROUND == 0, "the rounds are uneven");

struct Staging {
    float4 sums[ROW_WARPS][ROUND][COLUMN_WARPS][32];
    float2 biases[BLOCK_ROWS / 2], gains[BLOCK_ROWS / 2];
    float token_scales[BLOCK_TOKENS];
};

struct Finish {
    const Matmul& p;
    Staging& shared;
    int tokens;
    float2 residuals[TURNS] = {};

    struct Share {
        int half;            // among the round's halves of fragments
        int block_row, row;  // the first of the two
        int block_token, token;
        bool first, second;  // whether each row has a result
    };

    INLINE Share share(int round, int turn) const {
        int half = turn * COLUMN_WARPS + warp() % COLUMN_WARPS, fragment = round * ROUND + half / 2;
        int block_row =
            (warp() / COLUMN_WARPS * ROW_TILES + fragment % ROW_TILES) * TILE_ROWS + lane() % 8 * 2;
        int block_token = fragment / ROW_TILES * TILE_TOKENS + half % 2 * 4 + lane() / 8;
        int row = blockIdx.x * BLOCK_ROWS + block_row, token = blockIdx.y * BLOCK_TOKENS + block_token;
        bool first = half < 2 * ROUND && token < tokens && row < p.rows;
        return {half, block_row, row, block_token, token, first, first && row + 1 < p.rows && !p.paired};
    }

    INLINE void load_constants() {
        ROLLED for (int i = threadIdx.x; i < BLOCK_ROWS; i += THREADS) {
            int column = p.first_column + (min(int(blockIdx.x) * BLOCK_ROWS + i, p.rows - 1) >> p.paired);
            ((float*)shared.biases)[i] = p.bias ? __ldg(p.bias + column) : 0;
            ((float*)shared.gains)[i] = gain_of(p.output, column);
        }
    }

    INLINE void load_norms() {
        constexpr int SHARERS = THREADS / BLOCK_TOKENS < 32 ? THREADS / BLOCK_TOKENS : 32;
        int token = threadIdx.x / SHARERS;
        if (warp() * 32 / SHARERS >= min(BLOCK_TOKENS, tokens - int(blockIdx.y) * BLOCK_TOKENS)) return;
        float scale = 1, sum = 0;
        if (p.squares) {
            const float4* parts = (const float4*)(p.squares + (blockIdx.y * BLOCK_TOKENS + token) * p.parts);
            ROLLED for (int first = threadIdx.x % SHARERS; first < p.parts / 4; first += 4 * SHARERS) {
                float4 some[4] = {};
                UNROLL for (int i = 0; i < 4; i++) if (first + i * SHARERS < p.parts / 4) some[i] =
                    parts[first + i * SHARERS];
                UNROLL for (int i = 0; i < 4; i++) sum += some[i].x + some[i].y + (some[i].z + some[i].w);
            }
            scale = p.gain_scale * rsqrtf(warp_sum<SHARERS>(sum) * p.inverse_width + p.epsilon);
        }
        if (threadIdx.x % SHARERS == 0) shared.token_scales[token] = scale;
    }

    INLINE void load_residuals(int round) {
        if (!p.residual) return;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            Share own = share(round, turn);
            const float* from = p.residual + (own.token * p.output.width + p.first_column + own.row);
            if (own.first) residuals[turn].x = from[0];
            if (own.second) residuals[turn].y = from[1];
        }
    }

    INLINE void stage(const float (&sums)[FRAGMENTS][4], int round) {
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
            float4& into = shared.sums[warp() / COLUMN_WARPS][f % ROUND][warp() % COLUMN_WARPS]
                                      [lane() % 4 * 8 + lane() / 4];
            if (f / ROUND == round) into = {sums[f][0], sums[f][2], sums[f][1], sums[f][3]};
        }
    }

    INLINE void write(int round, int turn) const {
        Share own = share(round, turn);
        if (own.half >= 2 * ROUND) return;
        float first = 0, second = 0;
        UNROLL for (int other = 0; other < COLUMN_WARPS; other++) {
            const float4* staged = shared.sums[warp() / COLUMN_WARPS][own.half / 2][other];
            float2 both =
                ((const float2*)(staged + own.half % 2 * 16 + lane() / 16 * 8 + lane() % 8))[lane() / 8 % 2];
            first += both.x, second += both.y;
        }
        float scale = shared.token_scales[own.block_token];
        float2 bias = shared.biases[own.block_row / 2], gain = shared.gains[own.block_row / 2];
        first = first * scale + bias.x + residuals[turn].x;
        second = second * scale + bias.y + residuals[turn].y;

        int column = p.first_column + (own.row >> p.paired);
        if (p.paired) first = silu(first) * second;
        if (p.gates) {
            const float* gates = p.gates + (own.token * p.output.width + column);
            first *= own.first ? silu(gates[0]) : 0, second *= own.second ? silu(gates[1]) : 0;
        }
        if (own.first) emit(p.output, own.token, column, first, gain.x);
        if (own.second) emit(p.output, own.token, column + 1, second, gain.y);
        if (!p.output.squares) return;
        float squares = warp_sum<8>((own.first ? first * first : 0) + (own.second ? second * second : 0));
        if (own.first && lane() % 8 == 0)
            p.output.squares[own.token * p.output.parts + p.first_part + own.row / TILE_ROWS] = squares;
    }

    static INLINE float silu(float x) { return __fdividef(x, 1 + __expf(fminf(-x, 80))); }
};

KERNEL(THREADS, RESIDENT_BLOCKS) matmul(const Matmul p) {
    __shared__ Staging staging;
    let_next_kernel_start();
    Walk walk(p, (blockIdx.x * ROW_WARPS + warp() / COLUMN_WARPS) * ROW_TILES);
    Finish finish{p, staging, __ldg(p.tokens)};
    if (blockIdx.y * BLOCK_TOKENS >= finish.tokens) return;
    if (blockIdx.y == 0 && warp() % COLUMN_WARPS == 0 && walk.steps > DEPTH) {
        UNROLL for (int m = 0; m < ROW_TILES; m++) prefetch(walk.weights[m], p.column_tiles * TILE_BYTES);
    }
    walk.has_token = TOKEN_TILES > 1 || blockIdx.y * TILE_TOKENS + lane() / 4 < finish.tokens;
    finish.load_constants();

    wait_for_earlier_kernels();
    UNROLL for (int quarter = 0; quarter < AHEAD; quarter++) walk.load_operands(quarter);
    constexpr bool FEW_RESIDUALS = FRAGMENTS == ROUND && TURNS <= 2;  // so they can wait in registers
    if (FEW_RESIDUALS) finish.load_residuals(0);
    finish.load_norms();
    walk.run();

    ROLLED for (int round = 0; round < FRAGMENTS / ROUND; round++) {
        if (!FEW_RESIDUALS) finish.load_residuals(round);
        if (round) __syncthreads();
        finish.stage(walk.sums, round);
        __syncthreads();
        UNROLL for (int turn = 0; turn < TURNS; turn++) finish.write(round, turn);
    }
}
