// All of attention for spans of a few tokens. Warps share out the pages, and so do several blocks where the
// context is long: one more for every SPLIT_PAGES pages, as far as the grid allows.
#include "attention.cuh"

// One row's attention over some of its pages.
struct Partial {
    float mixed[HEAD_SIZE], top, mass;
};

struct Merged {
    float mixed = 0, top = NO_SCORE, mass = 0;

    // One channel of one row, from `count` partial results that lie WARP_ROWS apart.
    INLINE Merged(const Partial* partials, int count, int channel) {
        UNROLL_BY(8) for (int i = 0; i < count; i++) {
            const Partial& other = partials[i * WARP_ROWS];
            float higher = fmaxf(top, other.top);
            float ours = exp2f(top - higher), theirs = exp2f(other.top - higher);
            mixed = mixed * ours + other.mixed[channel] * theirs;
            mass = mass * ours + other.mass * theirs;
            top = higher;
        }
    }
};

// Whether this block is the last of `blocks` to get here, and so sees what the others wrote.
INLINE bool arrives_last(u32* arrivals, int blocks) {
    __shared__ bool last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return last;
}

KERNEL(THREADS, RESIDENT_BLOCKS) attend_short(const Attend p) {
    __shared__ __align__(16) u16 queries[WARP_ROWS][QUERY_PITCH];
    __shared__ Partial by_warp[WARPS][WARP_ROWS];
    let_next_kernel_start();
    const Piece piece = p.pieces[blockIdx.x];  // before the count, so that the two loads overlap
    if (blockIdx.x >= *p.count) return;
    int tokens = (piece.first_row + piece.rows - 1) / SHARING + 1;
    int pages = ceil_div(piece.start + tokens, PAGE_TOKENS);
    int blocks = min(int(gridDim.z), ceil_div(pages, SPLIT_PAGES));
    if (blockIdx.z >= blocks) return;
    int first_page = blockIdx.z * WARPS + warp(), stride = blocks * WARPS;
    for (int page = first_page; page < min(pages, first_page + 2 * stride); page += stride)
        prefetch_head(p.pool, p.pages[piece.table + page], p.layer * KV_HEADS + blockIdx.y);
    Rotor rotor = Rotor::prepare(p);

    wait_for_earlier_kernels();
    // Each block stores all the new tokens that it will read; where blocks overlap they write the same bytes.
    for (int job = warp(); job < piece.rows + 2 * tokens; job += WARPS) {
        int token = (job - piece.rows) / 2;
        if (job < piece.rows) rotor.load_query(piece, job, queries[job]);
        else if ((piece.start + token) / PAGE_TOKENS % stride / WARPS == blockIdx.z)
            rotor.store(piece, token, job % 2);
    }
    __syncthreads();

    Softmax softmax(piece, 0, queries[0]);
    softmax.walk(p, p.pages + piece.table, first_page, stride, true);
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
        Partial* rows = by_warp[warp()] + r * TILE_ROWS;
        float mass = warp_sum<4>(softmax.masses[r]);
        if (lane() % 4 == 0) rows[lane() / 4].top = softmax.tops[r], rows[lane() / 4].mass = mass;
        UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int i = 0; i < 4; i++) {
            int row = lane() % 4 * 2 + i % 2, channel = slab * 16 + i / 2 * 8 + lane() / 4;
            rows[row].mixed[channel] = softmax.mixed[r][slab][i];
        }
    }
    __syncthreads();

    int team = blockIdx.x * KV_HEADS + blockIdx.y;
    Partial* by_block = (Partial*)p.partials + team * gridDim.z * WARP_ROWS;
    for (int i = threadIdx.x; i < piece.rows * HEAD_SIZE; i += THREADS) {
        int row = i / HEAD_SIZE, channel = i % HEAD_SIZE;
        Merged merged(&by_warp[0][row], WARPS, channel);
        if (blocks == 1) {
            emit_row(p, piece, row, channel, __fdividef(merged.mixed, merged.mass));
            continue;
        }
        Partial& own = by_block[blockIdx.z * WARP_ROWS + row];
        own.mixed[channel] = merged.mixed;
        if (channel == 0) own.top = merged.top, own.mass = merged.mass;
    }
    if (blocks == 1 || !arrives_last(p.arrivals + team, blocks)) return;
    for (int i = threadIdx.x; i < piece.rows * HEAD_SIZE; i += THREADS) {
        Merged merged(by_block + i / HEAD_SIZE, blocks, i % HEAD_SIZE);
        emit_row(p, piece, i / HEAD_SIZE, i % HEAD_SIZE, __fdividef(merged.mixed, merged.mass));
    }
}
