// Paged attention on the tensor cores, with the head norms, the rotation and the KV store before it.
//
// A row is one query head of one token. The rows that share a KV head are numbered through a span, and the
// host cuts them into pieces of a block each. Set by the host, beside the page's shape: HEADS, GATED,
// ROPE_PAIRS and ROW_TILES.
//
// A row's bits depend on its position alone. Pages are cut into segments, and a segment's pages are dealt
// into chains. Each chain is a softmax of its own; a segment adds its chains in order, and a row its
// segments.
#include "finishing.cuh"
#include "pages.cuh"

constexpr int SHARING = HEADS / KV_HEADS;
constexpr int FIRST_KEY = GATED ? 2 * HEADS : HEADS;  // among the input's heads; gates follow each query
constexpr int TILE_ROWS = 8;
constexpr int WARP_ROWS = ROW_TILES * TILE_ROWS;
constexpr int QUERY_PITCH = ceil_div(HEAD_SIZE, 64) * 64 + 16;  // spreads the rows over the memory banks
constexpr float NO_SCORE = -1e30f;                              // finite, so that it can be taken from itself

struct Piece {
    int first_token;  // of the span, among the step's
    int start;        // the span's first position
    int first_row;
    int rows;
    int table;  // where the span's pages begin among the step's
    int axes;   // of its rope positions, or 0 if those are its plain ones
    int rope;   // where they begin, as [token][axis], among the step's pages
};

struct Attend {
    const int* count;
    const Piece* pieces;
    const u64* pages;
    char* pool;
    int layer;
    const float* qkv;
    const float* query_gain;  // null without a norm
    const float* key_gain;
    float query_epsilon;
    float key_epsilon;
    const u64* turns;  // each pair's rotation for one position, in 2^-64 of a turn
    float magnitude;
    float score_scale;  // gives scores in powers of two
    float* partials;    // [piece][KV head][segment][row]
    int most_segments;
    u32* arrivals;  // [piece][KV head], zero between launches
    Output output;
};

// Blocks start in order, so every head's longest piece comes before any head's shortest.
INLINE int kv_head() { return blockIdx.x; }
INLINE int piece_index() { return blockIdx.y; }

// Segments have 16 pages. After the first 32 their length doubles with every 16, so there are never many.
INLINE int first_page(int segment) {
    int level = max(0, segment / 16 - 1);
    return (segment - 16 * level) * 16 << level;
}

INLINE int segment_of(int page) {
    int level = 32 - __clz(page / 512);
    return 16 * level + (page >> level) / 16;
}

INLINE int token_of(const Piece& piece, int row) { return (piece.first_row + row) / SHARING; }
INLINE int head_of(const Piece& piece, int row) {
    return kv_head() * SHARING + (piece.first_row + row) % SHARING;
}
INLINE int position_of(const Piece& piece, int row) {
    return piece.start + token_of(piece, min(row, piece.rows - 1));
}

// One head's worth of the input, for the span's token-th token.
INLINE const float* input(const Attend& p, const Piece& piece, int token, int index) {
    return p.qkv + (u64(piece.first_token + token) * (FIRST_KEY + 2 * KV_HEADS) + index) * HEAD_SIZE;
}

// How two partial results of a row are added.
struct Blend {
    float ours, theirs;

    INLINE float operator()(float own, float other) const { return fmaf(own, ours, other * theirs); }
};

// The highest score of a partial result, and its mass relative to that. Adding an empty one changes no bit.
struct Weighing {
    float top = NO_SCORE, mass = 0;

    INLINE Blend add(Weighing other) {
        float higher = fmaxf(top, other.top);
        Blend blend = {exp2f(top - higher), exp2f(other.top - higher)};
        top = higher, mass = blend(mass, other.mass);
        return blend;
    }
};

// Normalises and rotates heads, a warp to each.
struct Rotor {
    static constexpr int HALF = HEAD_SIZE / 2, PER_LANE = ceil_div(HALF, 32);
    const Attend& p;

    struct Constants {
        u64 turns[ROPE_PAIRS];
        float gains[2][HEAD_SIZE];  // of queries and of keys
    } & constants;

    // The whole block fetches the constants, and does so before it waits for earlier kernels.
    static INLINE Rotor prepare(const Attend& p) {
        __shared__ Constants constants;
        ROLLED for (int i = threadIdx.x; i < HEAD_SIZE; i += THREADS) {
            if (i < ROPE_PAIRS) constants.turns[i] = __ldg(p.turns + i);
            constants.gains[0][i] = p.query_gain ? __ldg(p.query_gain + i) : 1;
            constants.gains[1][i] = p.key_gain ? __ldg(p.key_gain + i) : 1;
        }
        __syncthreads();
        return {p, constants};
    }

    // Channels go in pairs: first those that the rope turns, and then the rest.
    static INLINE int low_channel(int i) { return i < ROPE_PAIRS ? i : ROPE_PAIRS + i; }
    static INLINE int high_channel(int i) { return i < ROPE_PAIRS ? ROPE_PAIRS + i : HALF + i; }

    INLINE float2 turn(const Piece& piece, int token, int i) const {
        if (i >= ROPE_PAIRS) return {1, 0};
        u64 position =
            piece.axes ? p.pages[piece.rope + token * piece.axes + i % piece.axes] : piece.start + token;
        int phase = constants.turns[i] * position >> 32;  // whole turns wrap away
        float angle = phase * (3.14159265f / 0x80000000u);
        return {__cosf(angle) * p.magnitude, __sinf(angle) * p.magnitude};
    }

    template <typename Put>
    INLINE void rotate(const Piece& piece, int token, int index, bool key, Put put) const {
        const float* from = input(p, piece, token, index);
        float low[PER_LANE], high[PER_LANE], squares = 0, scale = 1;
        UNROLL for (int j = 0; j < PER_LANE; j++) {
            int i = j * 32 + lane();
            low[j] = i < HALF ? from[low_channel(i)] : 0, high[j] = i < HALF ? from[high_channel(i)] : 0;
            squares += low[j] * low[j] + high[j] * high[j];
        }
        if (key ? p.key_gain : p.query_gain)
            scale = rsqrtf(warp_sum(squares) / HEAD_SIZE + (key ? p.key_epsilon : p.query_epsilon));
        UNROLL for (int j = 0; j < PER_LANE; j++) {
            int i = j * 32 + lane();
            if (i >= HALF) break;
            auto [cos, sin] = turn(piece, token, i);
            float a = low[j] * scale * constants.gains[key][low_channel(i)];
            float b = high[j] * scale * constants.gains[key][high_channel(i)];
            put(low_channel(i), half_of(a * cos - b * sin));
            put(high_channel(i), half_of(b * cos + a * sin));
        }
    }

    INLINE void load_query(const Piece& piece, int row, u16* into) const {
        rotate(piece, token_of(piece, row), head_of(piece, row) << GATED, false,
               [&](int c, u16 x) { into[c] = x; });
    }

    // Store the key, or else the value, of the span's token-th token.
    INLINE void store(const Piece& piece, int token, bool key) const {
        int position = piece.start + token, slot = position % PAGE_TOKENS;
        Head<16> page(p.pool, __ldg(p.pages + piece.table + position / PAGE_TOKENS),
                      p.layer * KV_HEADS + kv_head());
        if (key)
            return rotate(piece, token, FIRST_KEY + kv_head(), true,
                          [&](int c, u16 x) { page.unit(key_place(slot, c)) = x; });
        const float* from = input(p, piece, token, FIRST_KEY + KV_HEADS + kv_head());
        float values[2 * PER_LANE];
        UNROLL for (int j = 0; j < 2 * PER_LANE; j++) values[j] = from[min(j * 32 + lane(), HEAD_SIZE - 1)];
        UNROLL for (int j = 0; j < 2 * PER_LANE; j++)
            if (j * 32 + lane() < HEAD_SIZE)
                page.unit(value_place(slot, j * 32 + lane())) = half_of(values[j]);
    }
};

// A warp's softmax and weighted values so far. Lane 4g + t keeps the top and a part of the mass of row g, and
// channels g and g + 8 of each slab for rows 2t and 2t + 1.
struct Softmax {
    const u16* queries;
    int positions[ROW_TILES], last_position;
    float tops[ROW_TILES], masses[ROW_TILES] = {}, mixed[ROW_TILES][SLABS][4] = {};

    INLINE Softmax(const Piece& piece, int first_row, const u16* queries) : queries(queries) {
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            positions[r] = position_of(piece, first_row + r * TILE_ROWS + lane() / 4);
            tops[r] = NO_SCORE;
        }
        last_position = position_of(piece, first_row + WARP_ROWS - 1);
    }

    INLINE uint2 query(int row_tile, int slab) const {
        if (row_tile >= ROW_TILES) return {0, 0};
        return *(const uint2*)(queries + (row_tile * TILE_ROWS + lane() / 4) * QUERY_PITCH + slab * 16 +
                               lane() % 4 * 4);
    }

    template <int BITS>
    INLINE void add(const Head<BITS>& head, int page, float score_scale) {
        float scores[ceil_div(ROW_TILES, 2)][4][4] = {};
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            u32 keys[8];
            head.load_keys(slab, keys);
            UNROLL for (int r = 0; r < ROW_TILES; r += 2) {
                uint2 upper = query(r, slab), lower = query(r + 1, slab);
                UNROLL for (int j = 0; j < 4; j++)
                    mma(scores[r / 2][j], {upper.x, lower.x, upper.y, lower.y}, keys[2 * j], keys[2 * j + 1]);
            }
        }

        int first = page * PAGE_TOKENS + lane() % 4 * 8;  // this lane's first position
        u32 shares[ROW_TILES][4];
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            float own[8];
            UNROLL for (int i = 0; i < 8; i++)
                own[i] = first + i <= positions[r] ? scores[r / 2][i / 2][r % 2 * 2 + i % 2] * score_scale
                                                   : minus_infinity();
            raise_top(r, own);
            UNROLL for (int i = 0; i < 8; i++) masses[r] += own[i] = exp2f(own[i] - tops[r]);
            UNROLL for (int j = 0; j < 4; j++) shares[r][j] = pair_of(own[2 * j], own[2 * j + 1]);
        }

        u32 written[4];  // slots yet to be written may hold NaN, which even a share of zero would spread
        UNROLL for (int j = 0; j < 4; j++)
            written[j] = first + 2 * j < last_position    ? 0xffffffff
                         : first + 2 * j == last_position ? 0xffff
                                                          : 0;
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            u32 v[8];
            head.load_values(slab, v);
            if constexpr (BITS == 16)
                UNROLL for (int i = 0; i < 8; i++) v[i] &= written[i / 2];
            UNROLL for (int r = 0; r < ROW_TILES; r++)
                UNROLL for (int j = 0; j < 4; j += 2)
                    mma(mixed[r][slab], {v[2 * j], v[2 * j + 1], v[2 * j + 2], v[2 * j + 3]}, shares[r][j],
                        shares[r][j + 1]);
        }
    }

    INLINE void raise_top(int r, const float (&scores)[8]) {
        float top = tops[r];
        UNROLL for (int i = 0; i < 8; i++) top = fmaxf(top, scores[i]);
        top = warp_max<4>(top);
        float fade = exp2f(tops[r] - top);
        tops[r] = top, masses[r] *= fade;
        UNROLL for (int n = 0; n < 2; n++) {
            float theirs = of_own_row(fade, n);
            UNROLL for (int slab = 0; slab < SLABS; slab++)
                mixed[r][slab][n] *= theirs, mixed[r][slab][n + 2] *= theirs;
        }
    }

    // A number that lanes keep for row g, as it is for row 2t + n.
    static INLINE float of_own_row(float value, int n) {
        return __shfl_sync(ALL_LANES, value, (lane() % 4 * 2 + n) * 4);
    }

    // Take in every stride-th page from `page` up to `end`.
    INLINE void walk(const Attend& p, const u64* table, int page, int end, int stride, bool prefetching) {
        int head = p.layer * KV_HEADS + kv_head();
        ROLLED for (; page < end; page += stride) {
            if (prefetching && page + 2 * stride < end)
                prefetch_head(p.pool, __ldg(table + page + 2 * stride), head);
            with_head(p.pool, __ldg(table + page), head, [&](auto now) { add(now, page, p.score_scale); });
        }
    }
};

INLINE void emit_row(const Attend& p, const Piece& piece, int row, int channel, float mixed,
                     Weighing weighing) {
    int token = token_of(piece, row), head = head_of(piece, row);
    float value = mixed * __fdividef(1, weighing.mass);
    if constexpr (GATED) value *= sigmoid(input(p, piece, token, 2 * head + 1)[channel]);
    emit(p.output, piece.first_token + token, head * HEAD_SIZE + channel, value, 1);
}

// Each lane names a row, which may lie beyond the piece.
INLINE void hand_in_row(const Attend& p, const Piece& piece, int row) {
    hand_in(p.output, piece.first_token + token_of(piece, row), head_of(piece, row) * HEAD_SIZE,
            row < piece.rows ? HEAD_SIZE : 0);
}
