// Activations times packed weights, with the norm before and the bias, gate or residual after.
//
// Weights are unpacked in registers. Set by the host, beside the layout and the PRODUCT: a warp computes
// ROW_TILES x TOKEN_TILES fragments of results; a block has ROW_WARPS x COLUMN_WARPS warps; and DEPTH tiles
// of weights are on their way at a time.
//
// The columns are cut into CHAINS stretches. Each is summed from zero, and those sums are added in order. So
// tilings with as many chains give the same bits, whether warps share the chains out or one takes them all.
#include "products.cuh"

constexpr int BLOCK_ROWS = ROW_WARPS * ROW_TILES * TILE_ROWS;
constexpr int BLOCK_TOKENS = TOKEN_TILES * TILE_TOKENS;
constexpr int OWN_CHAINS = CHAINS / COLUMN_WARPS;
static_assert(THREADS >= BLOCK_TOKENS && (OWN_CHAINS == 1 || COLUMN_WARPS * DEPTH == 1),
              "the tiling is impossible");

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

struct Epilogue {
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

    // However many lanes share a token, they add its squares in the order that a whole warp would.
    INLINE void load_norms() {
        constexpr int SHARERS = THREADS / BLOCK_TOKENS < 32 ? THREADS / BLOCK_TOKENS : 32;
        constexpr int OWN_LANES = 32 / SHARERS, LOADS = OWN_LANES > 4 ? OWN_LANES : 4;
        int token = threadIdx.x / SHARERS;
        if (warp() * 32 / SHARERS >= min(BLOCK_TOKENS, tokens - int(blockIdx.y) * BLOCK_TOKENS)) return;
        float scale = 1, sums[OWN_LANES] = {};
        if (p.squares) {
            const float4* parts = (const float4*)(p.squares + (blockIdx.y * BLOCK_TOKENS + token) * p.parts);
            ROLLED for (int first = threadIdx.x % SHARERS; first < p.parts / 4; first += LOADS * SHARERS) {
                float4 some[LOADS] = {};
                UNROLL for (int i = 0; i < LOADS; i++)
                    if (first + i * SHARERS < p.parts / 4) some[i] = parts[first + i * SHARERS];
                UNROLL for (int i = 0; i < LOADS; i++)
                    sums[i % OWN_LANES] += some[i].x + some[i].y + (some[i].z + some[i].w);
            }
            UNROLL for (int gap = 16; gap > 0; gap /= 2) {
                if (gap < SHARERS) sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], gap);
                UNROLL for (int i = 0; i < OWN_LANES / 2; i++)
                    if (i < gap / SHARERS) sums[i] += sums[i + gap / SHARERS];
            }
            scale = p.gain_scale * rsqrtf(sums[0] * p.inverse_width + p.epsilon);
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

    INLINE void hand_in_results() const {
        int block_token = warp() + lane() * WARPS, token = blockIdx.y * BLOCK_TOKENS + block_token;
        int row = blockIdx.x * BLOCK_ROWS,
            rows = block_token < BLOCK_TOKENS && token < tokens ? min(BLOCK_ROWS, p.rows - row) : 0;
        hand_in(p.output, token, p.first_column + (row >> p.paired), rows >> p.paired);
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
    constexpr bool FEW_RESIDUALS = FRAGMENTS == ROUND && TURNS <= 2;  // so they can wait in registers
    if (FEW_RESIDUALS) epilogue.load_residuals(0);
    epilogue.load_norms();
    walk.run(p, product);

    ROLLED for (int round = 0; round < FRAGMENTS / ROUND; round++) {
        if (!FEW_RESIDUALS) epilogue.load_residuals(round);
        if (round) __syncthreads();
        epilogue.stage(walk.sums, round);
        __syncthreads();
        UNROLL for (int turn = 0; turn < TURNS; turn++) epilogue.write(round, turn);
    }
    if constexpr (FINISHES) {
        __syncthreads();
        epilogue.hand_in_results();
    }
}
