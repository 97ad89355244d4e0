// Pick a token from the chunks of one draw.
#include "sampling.cuh"

template <typename T, typename Reduce>
INLINE T across_block(T value, Reduce across_warp) {
    __shared__ T partial[32];
    value = across_warp(value);
    __syncthreads();
    if (lane() == 0) partial[warp()] = value;
    __syncthreads();
    return across_warp(lane() < WARPS ? partial[lane()] : T(0));
}

INLINE u64 block_max(u64 value) {
    return across_block(value, [](u64 each) { return warp_max(each); });
}
INLINE float block_sum(float value) {
    return across_block(value, [](float each) { return warp_sum(each); });
}

// Searches of one draw's scores. A floor is a rank, and admits the scores at or above it.
struct Scores {
    const Draw& draw;
    const float* scores;
    const Chunk* chunks;
    int count;
    float top;

    // Offer each chunk that reaches the floor to `whole`. If that declines, its admitted scores go to `each`.
    template <typename Whole, typename Each>
    INLINE void visit(u32 floor, Whole whole, Each each) const {
        for (int base = warp(); base < count; base += THREADS) {
            int mine = base + lane() * WARPS;
            bool declined = mine < count && rank_of(chunks[mine].top) >= floor && !whole(chunks[mine]);
            for (u32 pending = __ballot_sync(ALL_LANES, declined); pending; pending &= pending - 1) {
                int first = (base + (__ffs(pending) - 1) * WARPS) * CHUNK + lane();
                float loaded[PER_LANE];
                UNROLL for (int j = 0; j < PER_LANE; j++) loaded[j] = scores[first + j * 32];
                UNROLL for (int j = 0; j < PER_LANE; j++) if (rank_of(loaded[j]) >= floor)
                    each(loaded[j], first + j * 32);
            }
        }
    }

    // The rank of the k-th highest score, or of the k-th highest chunk top, found a byte at a time.
    INLINE u32 kth(int k, u32 floor, bool tops_only) const {
        __shared__ int tally[256];
        u32 found = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            __syncthreads();
            for (int i = threadIdx.x; i < 256; i += THREADS) tally[i] = 0;
            __syncthreads();
            auto note = [&](float score, int) {
                u32 byte = (rank_of(score) - found) >> shift;
                if (byte < 256) atomicAdd(&tally[255 - byte], 1);
            };
            auto note_top = [&](const Chunk& chunk) {
                if (tops_only) note(chunk.top, 0);
                return tops_only;
            };
            visit(max(floor, found), note_top, note);
            __syncthreads();

            int mine = 0;  // every warp finds the same byte, each lane adding up eight tallies
            UNROLL for (int j = 0; j < 8; j++) mine += tally[lane() * 8 + j];
            int through = mine;
            UNROLL for (int gap = 1; gap < 32; gap *= 2) {
                int before = __shfl_sync(ALL_LANES, through, lane() - gap & 31);
                if (lane() >= gap) through += before;
            }
            int owner = __ffs(__ballot_sync(ALL_LANES, through >= k)) - 1, at = owner * 8;
            for (k -= __shfl_sync(ALL_LANES, through - mine, owner); tally[at] < k; at++) k -= tally[at];
            found |= u32(255 - at) << shift;
        }
        return found;
    }

    INLINE float mass(u32 floor) const {
        float sum = 0;
        visit(
            floor,
            [&](const Chunk& c) {
                if (floor == 0) sum += c.mass * __expf(scaled(draw, c.top, top));
                return floor == 0;
            },
            [&](float score, int) { sum += __expf(scaled(draw, score, top)); });
        return block_sum(sum);
    }

    INLINE int winner(u32 floor) const {
        u64 best = 0;
        visit(
            floor,
            [&](const Chunk& c) {
                if (rank_of(c.score) < floor) return false;
                best = max(best, bid_of(scaled(draw, c.top, top) + c.noisy, c.token));
                return true;
            },
            [&](float score, int token) {
                best = max(best, bid_of(scaled(draw, score, top) + noise(draw, token), token));
            });
        return ~u32(block_max(best));
    }

    INLINE int filtered_winner() const {
        u32 floor = 0;
        if (draw.top_k > 0) {
            if (draw.top_k <= count) floor = kth(draw.top_k, 0, true);  // leaves about k chunks
            floor = kth(draw.top_k, floor, false);
        }
        float allowance = draw.top_p < 1 ? draw.top_p * mass(floor) : 0;
        floor = max(floor, rank_of(top + draw.temperature * draw.log_min_p));
        // Top-p keeps a token if those above it weigh less than the allowance. A winner that fails takes all
        // below it out of the running, so a few rounds settle it.
        while (true) {
            int token = winner(floor);
            if (draw.top_p >= 1 || scores[token] == top) return token;
            floor = rank_of(scores[token]) + 1;
            if (mass(floor) < allowance) return token;
        }
    }
};

// It outbids every score. Its value is NaN, so no filter looks further, and its token is NO_TOKEN.
constexpr u64 RUINED_BID = ~u64(0) << 32 | ~u32(NO_TOKEN);

KERNEL(THREADS, 1) choose(const Sample p) {
    if (blockIdx.x >= *p.count) return;
    const Draw draw = p.draws[blockIdx.x];
    int count = ceil_div(p.vocab_size, CHUNK);
    const Chunk* chunks = p.chunks + blockIdx.x * count;
    wait_for_earlier_kernels();

    u64 best = 0;
    for (int i = threadIdx.x; i < count; i += THREADS)
        best = max(best, chunks[i].token == NO_TOKEN ? RUINED_BID : bid_of(chunks[i].top, chunks[i].token));
    best = block_max(best);
    float top = value_of(best >> 32);
    int token = ~u32(best);
    if (draw.temperature > 0 && fabsf(top) < -minus_infinity())
        token =
            Scores{draw, p.scores + u64(blockIdx.x) * count * CHUNK, chunks, count, top}.filtered_winner();
    if (threadIdx.x == 0) p.drawn_on_host[blockIdx.x] = token, p.drawn[blockIdx.x] = max(token, 0);
}
