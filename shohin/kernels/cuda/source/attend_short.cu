// All of attention for spans of a few tokens. A warp takes one chain of each segment, and blocks share out
// the segments, as far as the grid allows.
#include "attention.cuh"

constexpr int ITEMS = ceil_div(WARP_ROWS * HEAD_SIZE, THREADS);  // channels of rows, to a thread

// One row's attention over some of its pages.
struct Partial {
    float mixed[HEAD_SIZE];
    Weighing weighing;
};

// One channel of that.
struct Merged {
    float mixed = 0;
    Weighing weighing;

    INLINE void add(float other, Weighing theirs) { mixed = weighing.add(theirs)(mixed, other); }

    // Take in `count` partial results that lie WARP_ROWS apart.
    INLINE void add(const Partial* partials, int count, int channel) {
        UNROLL_BY(8) for (int i = 0; i < count * WARP_ROWS; i += WARP_ROWS)
            add(partials[i].mixed[channel], partials[i].weighing);
    }
};

template <typename Use>
INLINE void for_each_item(const Piece& piece, Use use) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
        int i = item * THREADS + threadIdx.x;
        if (i < piece.rows * HEAD_SIZE) use(item, i / HEAD_SIZE, i % HEAD_SIZE);
    }
}

INLINE void put(const Softmax& softmax, Partial* partials) {
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
        Partial* rows = partials + r * TILE_ROWS;
        float mass = warp_sum<4>(softmax.masses[r]);
        if (lane() % 4 == 0) rows[lane() / 4].weighing = {softmax.tops[r], mass};
        UNROLL for (int slab = 0; slab < SLABS; slab++)
            UNROLL for (int i = 0; i < 4; i++) {
                int row = lane() % 4 * 2 + i % 2, channel = slab * 16 + i / 2 * 8 + lane() / 4;
                rows[row].mixed[channel] = softmax.mixed[r][slab][i];
            }
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) attend_short(const Attend p) {
    __shared__ __align__(16) u16 queries[WARP_ROWS][QUERY_PITCH];
    __shared__ __align__(8) float chain_floats[WARPS * WARP_ROWS * sizeof(Partial) / 4];
    auto by_chain = (Partial*)chain_floats;  // shared memory may have no constructor
    let_next_kernel_start();
    const Piece piece = p.pieces[blockIdx.x];  // before the count, so that the two loads overlap
    if (blockIdx.x >= *p.count) return;
    int tokens = (piece.first_row + piece.rows - 1) / SHARING + 1;
    int pages = ceil_div(piece.start + tokens, PAGE_TOKENS), segments = segment_of(pages - 1) + 1;
    int blocks = min(int(gridDim.z), segments);
    if (blockIdx.z >= blocks) return;
    auto prefetch_chain = [&](int segment) {
        int first = first_page(segment) + warp();
        for (int page = first; page < min(pages, first + 2 * WARPS); page += WARPS)
            prefetch_head(p.pool, p.pages[piece.table + page], p.layer * KV_HEADS + blockIdx.y);
    };
    prefetch_chain(blockIdx.z);
    Rotor rotor = Rotor::prepare(p);

    wait_for_earlier_kernels();
    // Each block stores all the new tokens that it will read; where blocks overlap they write the same bytes.
    for (int job = warp(); job < piece.rows + 2 * tokens; job += WARPS) {
        int token = (job - piece.rows) / 2;
        if (job < piece.rows) rotor.load_query(piece, job, queries[job]);
        else if (segment_of((piece.start + token) / PAGE_TOKENS) % blocks == blockIdx.z)
            rotor.store(piece, token, job % 2);
    }

    int team = blockIdx.x * KV_HEADS + blockIdx.y;
    Partial* by_segment = (Partial*)p.partials + u64(team) * p.most_segments * WARP_ROWS;
    Merged totals[ITEMS];
    ROLLED for (int segment = blockIdx.z; segment < segments; segment += blocks) {
        if (segment + blocks < segments) prefetch_chain(segment + blocks);
        __syncthreads();
        Softmax softmax(piece, 0, queries[0]);
        softmax.walk(p, p.pages + piece.table, first_page(segment) + warp(),
                     min(pages, first_page(segment + 1)), WARPS, true);
        put(softmax, by_chain + warp() * WARP_ROWS);
        __syncthreads();
        for_each_item(piece, [&](int item, int row, int channel) {
            Merged part;
            part.add(by_chain + row, WARPS, channel);
            if (blocks == 1) return totals[item].add(part.mixed, part.weighing);
            Partial& own = by_segment[segment * WARP_ROWS + row];
            own.mixed[channel] = part.mixed;
            if (channel == 0) own.weighing = part.weighing;
        });
    }
    if (blocks > 1 && !arrives_last(p.arrivals + team, blocks)) return;
    for_each_item(piece, [&](int item, int row, int channel) {
        if (blocks > 1) totals[item].add(by_segment + row, segments, channel);
        emit_row(p, piece, row, channel, totals[item].mixed, totals[item].weighing);
    });
    if constexpr (FINISHES) {
        __syncthreads();
        hand_in_row(p, piece, warp() + lane() * WARPS);
    }
}
