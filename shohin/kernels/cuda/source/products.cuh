// The ways in which a warp multiplies tiles of weights by operands. The host sets PRODUCT to one.
//
// Each takes DEPTH steps, of one tile of columns each, and then advances. `steps` is how many are left.
// `take` gives up one sum, and numbers them as `mma` does. Fragment n * ROW_TILES + m has the tokens of
// tile n and the rows of tile m.
#include "tile.cuh"

constexpr int FRAGMENTS = ROW_TILES * TOKEN_TILES;
using Tiles = Tile[ROW_TILES];

// A walk along the operands of a block's tokens, whose tiles take QUADS times 16 bytes.
template <int QUADS>
struct Operands {
    const uint4* next;
    int pitch;
    int tokens;  // from the block's first on

    INLINE Operands(const uint4* all, int column_tiles, int first_tile, int step_tokens)
        : next(all + (blockIdx.y * TOKEN_TILES * column_tiles + first_tile) * QUADS),
          pitch(column_tiles * QUADS),
          tokens(step_tokens - blockIdx.y * TOKEN_TILES * TILE_TOKENS) {}

    INLINE const uint4* tile(int step, int n) const { return next + n * pitch + step * QUADS; }
    INLINE void advance() { next += DEPTH * QUADS; }
};

// Weights become half precision in registers. AHEAD quarters of operands are on their way at a time.
struct HalfProduct : Operands<128> {
    using Operands::Operands;
    uint4 quarters[AHEAD][TOKEN_TILES] = {};
    float sums[FRAGMENTS][4] = {};

    INLINE void load(int quarter, int steps) {
        if (quarter / 4 >= steps || (TOKEN_TILES == 1 && lane() / 4 >= tokens)) return;
        UNROLL for (int n = 0; n < TOKEN_TILES; n++)
            quarters[quarter % AHEAD][n] = (tile(quarter / 4, n) + lane())[quarter % 4 * 32];
    }

    INLINE void start(int steps) {
        UNROLL for (int quarter = 0; quarter < AHEAD; quarter++) load(quarter, steps);
    }

    INLINE void multiply(const Tiles& tiles, int step, int steps) {
        UNROLL for (int quarter = 4 * step; quarter < 4 * step + 4; quarter++) {
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int m = 0; m < ROW_TILES; m++) {
                    uint4 a = tiles[m].fragment(quarter % 4 * 2 + half);
                    UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
                        const uint4& x = quarters[quarter % AHEAD][n];
                        mma(sums[n * ROW_TILES + m], a, half ? x.z : x.x, half ? x.w : x.y);
                    }
                }
            load(quarter + AHEAD, steps);
        }
    }

    INLINE float take(int fragment, int i) { return taken(sums[fragment][i]); }
};

// Bytes on the tensor cores, for layouts with one scale to a row of a tile. AHEAD tiles of operands are on
// their way at a time.
struct ByteProduct : Operands<BYTE_TILE_QUADS<TILE_COLUMNS>> {
    using Operands::Operands;
    static constexpr int BIAS = 0x4b400000;  // integers that are added to these bits add to that float

    struct Loaded {
        uint4 halves[2];
        float2 scales;
    } loaded[AHEAD] = {};
    float sums[FRAGMENTS][4] = {};

    INLINE void load(int index, int steps) {
        if (index / TOKEN_TILES >= steps) return;
        const uint4* from = tile(index / TOKEN_TILES, index % TOKEN_TILES);
        loaded[index % AHEAD] = {{from[lane()], from[32 + lane()]}, ((const float2*)(from + 64))[lane() % 4]};
    }

    INLINE void start(int steps) {
        UNROLL for (int index = 0; index < AHEAD; index++) load(index, steps);
    }

    INLINE void multiply(const Tiles& tiles, int step, int steps) {
        UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
            const Loaded& x = loaded[(step * TOKEN_TILES + n) % AHEAD];
            UNROLL for (int m = 0; m < ROW_TILES; m++) {
                const Tile& w = tiles[m];
                int dots[4] = {BIAS, BIAS, BIAS, BIAS};
                UNROLL for (int word = 0; word < 8; word += 2) {
                    const uint4& half = x.halves[word / 4];
                    uint4 a = {w.bytes(0, word), w.bytes(1, word), w.bytes(0, word + 1),
                               w.bytes(1, word + 1)};
                    mma_bytes(dots, a, word % 4 ? half.z : half.x, word % 4 ? half.w : half.y);
                }
                UNROLL for (int i = 0; i < 4; i++) {
                    float dot = __uint_as_float(dots[i]) - __uint_as_float(BIAS);
                    float& sum = sums[n * ROW_TILES + m][i];
                    sum = fmaf(dot, w.float_factor(0, i / 2, 0) * (i % 2 ? x.scales.y : x.scales.x), sum);
                }
            }
            load(step * TOKEN_TILES + n + AHEAD, steps);
        }
    }

    INLINE float take(int fragment, int i) { return taken(sums[fragment][i]); }
};

// Bytes without tensor cores. A lane multiplies its own 2 x 32 weights by each token in turn.
struct Dp4aProduct : Operands<BYTE_TILE_QUADS<32>> {
    using Operands::Operands;
    static constexpr int GROUP_WORDS = GROUP == 16 ? 4 : 8;
    float sums[FRAGMENTS][TILE_TOKENS][2] = {};

    INLINE void start(int) {}

    INLINE void multiply(const Tiles& tiles, int step, int) {
        UNROLL for (int token = 0; token < TOKEN_TILES * TILE_TOKENS; token++) {
            if (token >= tokens) break;
            int n = token / TILE_TOKENS, g = token % TILE_TOKENS;
            const uint4* from = tile(step, n);
            uint4 low = from[g * 4 + lane() % 4], high = from[32 + g * 4 + lane() % 4];
            const u32 x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            float scale = ((const float*)(from + 64))[g * 4 + lane() % 4];
            UNROLL for (int m = 0; m < ROW_TILES; m++)
                UNROLL for (int row = 0; row < 2; row++) {
                    float& sum = sums[n * ROW_TILES + m][g][row];
                    UNROLL for (int first = 0; first < 8; first += GROUP_WORDS)
                        sum = fmaf(group(tiles[m], row, first, x), scale, sum);
                }
        }
    }

    static INLINE float group(const Tile& w, int row, int first, const u32 (&x)[8]) {
        int dot = 0, total = 0;
        UNROLL for (int word = first; word < first + GROUP_WORDS; word++) {
            dot = __dp4a(int(w.bytes(row, word)), int(x[word]), dot);
            if constexpr (HAS_OFFSETS) total = __dp4a(int(EACH_BYTE), int(x[word]), total);
        }
        float scaled = dot * w.float_factor(0, row, first);
        return HAS_OFFSETS ? fmaf(total, w.float_factor(FACTOR_KINDS - 1, row, first), scaled) : scaled;
    }

    // Four lanes have parts of four tokens' sums, and trade them until each has one whole.
    INLINE float take(int fragment, int i) {
        auto trade = [](float first, float second, int bit) {
            bool keeps_second = lane() & bit;
            return (keeps_second ? second : first) +
                   __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, bit);
        };
        auto part = [&](int t) { return taken(sums[fragment][2 * t + i % 2][i / 2]); };
        float even = trade(part(0), part(2), 2), odd = trade(part(1), part(3), 2);
        return trade(even, odd, 1);
    }
};

#if IN_SLABS
// `HalfProduct` by Hopper's instructions, with the same sums in the same order. The tensor cores read a
// step's slab from shared memory, which has room for AHEAD. The last warp to finish with one sends for
// another.
struct GroupProduct {
    static constexpr int SLAB_BYTES = 2 * SLAB_TOKENS * TILE_COLUMNS;
    static_assert(TOKEN_TILES == SLAB_TILES && ROW_TILES * COLUMN_WARPS * DEPTH == 1 && WARPS % 4 == 0,
                  "the tiling is impossible");

    struct Stage {
        Delivery delivery;
        u32 finished;  // warps
    };

    const char* slabs;
    int steps, step = 0;
    uint4 unpacked[8];
    float sums[FRAGMENTS][4] = {};

    static INLINE Stage& stage(u32 step) {
        __shared__ Stage stages[AHEAD];
        return stages[step % AHEAD];
    }

    static INLINE char* slab(u32 step) { return dynamic_shared_memory() + step % AHEAD * SLAB_BYTES; }

    INLINE GroupProduct(const uint4* all, int column_tiles, int, int)
        : slabs((const char*)all + u64(blockIdx.y) * column_tiles * SLAB_BYTES), steps(column_tiles) {
        if (threadIdx.x < AHEAD) stage(threadIdx.x).finished = 0, stage(threadIdx.x).delivery.prepare();
        __syncthreads();
    }

    INLINE void send_for(int later) const {
        if (later < steps) stage(later).delivery.start(slab(later), slabs + later * SLAB_BYTES, SLAB_BYTES);
    }

    INLINE void start(int) const {
        if (threadIdx.x < AHEAD) send_for(threadIdx.x);
    }

    INLINE void pin_all() {
        UNROLL for (int i = 0; i < 4 * FRAGMENTS; i++) pin(sums[i / 4][i % 4]);
        UNROLL for (uint4& a : unpacked) pin(a.x), pin(a.y), pin(a.z), pin(a.w);
    }

    // It only starts the tensor cores, so the next weights load while they work.
    INLINE void multiply(const Tiles& tiles, int, int) {
        UNROLL for (int k = 0; k < 8; k++) unpacked[k] = tiles[0].fragment(k);
        pin_all();
        stage(step).delivery.wait(u32(step) / AHEAD);
        begin_group_mma();
        UNROLL for (int k = 0; k < 8; k++) group_mma(sums, unpacked[k], slab(step), k);
        commit_group_mma();
    }

    INLINE void advance() {
        finish_group_mma();
        pin_all();
        if (lane() == 0 && atomicInc(&stage(step).finished, WARPS - 1) == WARPS - 1) send_for(step + AHEAD);
        __syncwarp();
        step++;
    }

    INLINE float take(int fragment, int i) { return taken(sums[fragment][i]); }
};
#endif
