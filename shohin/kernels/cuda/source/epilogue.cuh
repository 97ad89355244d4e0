// What becomes of a block's sums in matmul.cu: the norm's scale, the bias, the residual or gate, and each
// form of the output.
#include "products.cuh"

constexpr int BLOCK_ROWS = ROW_WARPS * ROW_TILES * TILE_ROWS;
constexpr int BLOCK_TOKENS = TOKEN_TILES * TILE_TOKENS;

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

// Where warps share out the columns, their sums pass through shared memory, ROUND fragments at a time, to be
// added up and dealt out afresh. Either way, in each turn a lane has two neighbouring rows for one token.
constexpr bool DEALS = COLUMN_WARPS > 1;
constexpr int ROUND = DEALS && FRAGMENTS > 2048 / THREADS ? 2048 / THREADS : FRAGMENTS;
constexpr int TURNS = (2 * ROUND + COLUMN_WARPS - 1) / COLUMN_WARPS;
constexpr int LANE_GAP = DEALS ? 1 : 4;                             // among the eight that have a tile's rows
constexpr bool EARLY_RESIDUALS = FRAGMENTS == ROUND && TURNS <= 2;  // so few can wait in registers
static_assert(FRAGMENTS % ROUND == 0, "the rounds are uneven");

struct Staging {
    float4 sums[DEALS ? ROW_WARPS * ROUND : 1][COLUMN_WARPS][32];
    float2 biases[BLOCK_ROWS / 2], gains[BLOCK_ROWS / 2];
    float token_scales[BLOCK_TOKENS];
};

struct Epilogue {
    const Matmul& p;
    Staging& shared;
    int tokens;
    int round = 0;
    float2 results[TURNS], residuals[EARLY_RESIDUALS ? TURNS : 1] = {};

    struct Share {
        int turn;
        int block_row, row;  // the first of the two
        int block_token, token;
        int column;          // of the output
        bool first, second;  // whether each row has a result
    };

    static INLINE int half_fragment(int turn) { return turn * COLUMN_WARPS + warp() % COLUMN_WARPS; }

    template <typename Use>
    INLINE void each_turn(Use use) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            int half = half_fragment(turn), fragment = round * ROUND + half / 2;
            if (2 * ROUND % COLUMN_WARPS && half >= 2 * ROUND) break;
            int row_tile = warp() / COLUMN_WARPS * ROW_TILES + fragment % ROW_TILES;
            int block_row = row_tile * TILE_ROWS + lane() / LANE_GAP % 8 * 2;
            int block_token = fragment / ROW_TILES * TILE_TOKENS +
                              (DEALS ? half % 2 * 4 + lane() / 8 : lane() % 4 * 2 + half % 2);
            int row = blockIdx.x * BLOCK_ROWS + block_row, token = blockIdx.y * BLOCK_TOKENS + block_token;
            // With && the compiler branches for each result.
            bool first = (token < tokens) & (row < p.rows), second = first & (row + 1 < p.rows) & !p.paired;
            use(results[turn], Share{turn, block_row, row, block_token, token,
                                     p.first_column + (row >> p.paired), first, second});
        }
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

    // In a tensor of the output's shape, from the block's first token on.
    INLINE u32 index(Share own) const { return own.block_token * p.output.width + own.column; }
    INLINE u64 block_start() const { return u64(blockIdx.y * BLOCK_TOKENS) * u32(p.output.width); }

    // Whether both results may be moved as one.
    INLINE bool is_even() const { return (p.output.width | p.first_column | p.rows | p.paired) % 2 == 0; }

    INLINE float2 read(const float* tensor, Share own) const {
        const float* from = tensor + block_start() + index(own);
        return {own.first ? from[0] : 0, own.second ? from[1] : 0};
    }

    INLINE void load_residuals() {
        if (EARLY_RESIDUALS && p.residual)
            each_turn([&](float2&, Share own) { residuals[own.turn] = read(p.residual, own); });
    }

    INLINE void collect(const float (&sums)[FRAGMENTS][4]) {
        auto dealt = shared.sums + warp() / COLUMN_WARPS * ROUND;
        if constexpr (DEALS) {
            if (round) __syncthreads();
            UNROLL for (int f = 0; f < FRAGMENTS; f++)
                if (f / ROUND == round)
                    dealt[f % ROUND][warp() % COLUMN_WARPS][lane() % 4 * 8 + lane() / 4] = {
                        sums[f][0], sums[f][2], sums[f][1], sums[f][3]};
        }
        __syncthreads();
        each_turn([&](float2& x, Share own) {
            int half = half_fragment(own.turn);
            if constexpr (DEALS) {
                x = {};
                UNROLL for (int other = 0; other < COLUMN_WARPS; other++) {
                    const float4* four =
                        dealt[half / 2][other] + half % 2 * 16 + lane() / 16 * 8 + lane() % 8;
                    float2 both = ((const float2*)four)[lane() / 8 % 2];
                    x.x += both.x, x.y += both.y;
                }
            } else {
                x = {sums[half / 2][half % 2], sums[half / 2][half % 2 + 2]};
            }
        });
    }

    // Here and below, each choice is made once for all turns: in a short product this is much of the work.
    INLINE void complete() {
        each_turn([&](float2& x, Share own) {
            float scale = shared.token_scales[own.block_token];
            float2 bias = shared.biases[own.block_row / 2];
            x = {fmaf(x.x, scale, bias.x), fmaf(x.y, scale, bias.y)};
        });
        if (p.residual)
            each_turn([&](float2& x, Share own) {
                float2 residual = EARLY_RESIDUALS ? residuals[own.turn] : read(p.residual, own);
                x.x += residual.x, x.y += residual.y;
            });
        if (p.paired) each_turn([&](float2& x, Share) { x = {silu(x.x) * x.y, 0}; });
        if (p.gates)
            each_turn([&](float2& x, Share own) {
                float2 gates = read(p.gates, own);
                x.x *= silu(gates.x), x.y *= silu(gates.y);
            });
    }

    INLINE void write_values() {
        float* values = p.output.values + block_start();
        if (!DEALS && is_even())
            each_turn([&](float2& x, Share own) {
                if (own.first) *(float2*)(values + index(own)) = x;
            });
        else
            each_turn([&](float2& x, Share own) {
                float* to = values + index(own);
                if (own.first) to[0] = x.x;
                if (own.second) to[1] = x.y;
            });
    }

    INLINE void write_operands() {
        each_turn([&](float2& x, Share own) {
            float2 gain = shared.gains[own.block_row / 2];
            u16 first = half_of(x.x * gain.x), second = half_of(x.y * gain.y);
            if constexpr (DEALS) {
                if (own.first) p.output.operands[operand_index(p.output, own.token, own.column)] = first;
                if (own.second)
                    p.output.operands[operand_index(p.output, own.token, own.column + 1)] = second;
            } else {
                u16* halves = staged_halves(own.block_token) + (own.block_row >> p.paired);
                halves[0] = first;
                if (!p.paired) halves[1] = second;
            }
        });
    }

    INLINE void write_squares() {
        each_turn([&](float2& x, Share own) {
            float squares =
                warp_sum<8 * LANE_GAP, LANE_GAP>((own.first ? x.x * x.x : 0) + (own.second ? x.y * x.y : 0));
            if (own.first & (own.row % TILE_ROWS == 0))
                p.output.squares[own.token * p.output.parts + p.first_part + own.row / TILE_ROWS] = squares;
        });
    }

    // A lane's operands would lie far apart, so a large block gathers them first. `GroupProduct` is done with
    // this memory by then.
    static INLINE u16* staged_halves(int block_token) {
        return (u16*)dynamic_shared_memory() + block_token * (BLOCK_ROWS + 2);
    }

    INLINE void write_staged_halves() const {
        int row = blockIdx.x * BLOCK_ROWS, columns = min(BLOCK_ROWS, p.rows - row) >> p.paired;
        int first = p.first_column + (row >> p.paired);
        ROLLED for (int block_token = threadIdx.x / 4; block_token < BLOCK_TOKENS;
                    block_token += THREADS / 4) {
            int token = blockIdx.y * BLOCK_TOKENS + block_token;
            if (token >= tokens) return;
            const u16* halves = staged_halves(block_token);
            if ((first | columns) % 32 == 0)
                ROLLED for (int i = lane() % 4 * 32; i < columns; i += TILE_COLUMNS)
                    store_operands(p.output, token, first + i, (const u32*)(halves + i));
            else
                ROLLED for (int i = lane() % 4; i < columns; i += 4)
                    p.output.operands[operand_index(p.output, token, first + i)] = halves[i];
        }
    }

    INLINE void hand_in_results() const {
        int block_token = warp() + lane() * WARPS, token = blockIdx.y * BLOCK_TOKENS + block_token;
        int row = blockIdx.x * BLOCK_ROWS,
            rows = block_token < BLOCK_TOKENS && token < tokens ? min(BLOCK_ROWS, p.rows - row) : 0;
        hand_in(p.output, token, p.first_column + (row >> p.paired), rows >> p.paired);
    }

    INLINE void run(const float (&sums)[FRAGMENTS][4]) {
        ROLLED for (; round < FRAGMENTS / ROUND; round++) {
            collect(sums);
            complete();
            if (p.output.values) write_values();
            if (p.output.operands) write_operands();
            if (p.output.squares) write_squares();
        }
        if constexpr (!DEALS || FINISHES) __syncthreads();
        if (!DEALS && p.output.operands) write_staged_halves();
        if constexpr (FINISHES) hand_in_results();
    }
};
