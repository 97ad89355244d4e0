// All of attention for spans of a few tokens. A warp takes one chain of each segment, and blocks share out
// the segments, as far as the grid allows.
#include "attention.cuh"

constexpr int ROW_THREADS = THREADS / WARP_ROWS;  // that merge one row

// One row's attention over some of its pages.
struct Partial {
    float mixed[HEAD_SIZE];
    Weighing weighing;
};

// A thread's channels of that.
struct Merged {
    static constexpr int CHANNELS = ceil_div(HEAD_SIZE, ROW_THREADS);
    float mixed[CHANNELS] = {};
    Weighing weighing;

    template <typename Use>
    static INLINE void for_each_channel(Use use) {
        UNROLL for (int i = 0; i < CHANNELS; i++) {
            int channel = i * ROW_THREADS + threadIdx.x % ROW_THREADS;
            if (HEAD_SIZE % ROW_THREADS == 0 || channel < HEAD_SIZE) use(i, channel);
        }
    }

    INLINE void add(const Merged& other) {
        Blend blend = weighing.add(other.weighing);
        UNROLL for (int i = 0; i < CHANNELS; i++) mixed[i] = blend(mixed[i], other.mixed[i]);
    }

    // Take in `count` partial results that lie WARP_ROWS apart.
    INLINE void add(const Partial* partials, int count) {
        UNROLL_BY(WARPS) for (int index = 0; index < count; index++) {
            const Partial& partial = partials[index * WARP_ROWS];
            Merged other = {{}, partial.weighing};
            for_each_channel([&](int i, int channel) { other.mixed[i] = partial.mixed[channel]; });
            add(other);
        }
    }

    INLINE void store(Partial& partial) const {
        for_each_channel([&](int i, int channel) { partial.mixed[channel] = mixed[i]; });
        if (threadIdx.x % ROW_THREADS == 0) partial.weighing = weighing;
    }
};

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
    const Piece piece = p.pieces[piece_index()];  // before the count, so that the two loads overlap
    if (piece_index() >= *p.count) return;
    int tokens = (piece.first_row + piece.rows - 1) / SHARING + 1;
    int pages = ceil_div(piece.start + tokens, PAGE_TOKENS), segments = segment_of(pages - 1) + 1;
    int blocks = min(int(gridDim.z), segments);
    if (blockIdx.z >= blocks) return;
    auto prefetch_chain = [&](int segment) {
        int first = first_page(segment) + warp();
        for (int page = first; page < min(pages, first + 2 * WARPS); page += WARPS)
            prefetch_head(p.pool, p.pages[piece.table + page], p.layer * KV_HEADS + kv_head());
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

    int team = piece_index() * KV_HEADS + kv_head(), row = threadIdx.x / ROW_THREADS;
    Partial* by_segment = (Partial*)p.partials + u64(team) * p.most_segments * WARP_ROWS;
    Merged total;
    ROLLED for (int segment = blockIdx.z; segment < segments; segment += blocks) {
        if (segment + blocks < segments) prefetch_chain(segment + blocks);
        __syncthreads();
        Softmax softmax(piece, 0, queries[0]);
        softmax.walk(p, p.pages + piece.table, first_page(segment) + warp(),
                     min(pages, first_page(segment + 1)), WARPS, true);
        put(softmax, by_chain + warp() * WARP_ROWS);
        __syncthreads();
        if (row < piece.rows) {
            Merged part;
            part.add(by_chain + row, WARPS);
            if (blocks == 1) total.add(part);
            else part.store(by_segment[segment * WARP_ROWS + row]);
        }
    }
    if (blocks > 1 && !arrives_last(p.arrivals + team, blocks)) return;
    if (row < piece.rows) {
        if (blocks > 1) total.add(by_segment + row, segments);
        total.for_each_channel(
            [&](int i, int channel) { emit_row(p, piece, row, channel, total.mixed[i], total.weighing); });
    }
    if constexpr (FINISHES) {
        __syncthreads();
        hand_in_row(p, piece, warp() + lane() * WARPS);
    }
}
