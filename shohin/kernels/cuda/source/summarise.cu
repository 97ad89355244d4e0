// Adjust and mask the logits, and sum up each chunk. A warp takes a chunk.
#include "sampling.cuh"

KERNEL(THREADS, 1) summarise(const Sample p) {
    __shared__ float staged[WARPS * CHUNK];
    let_next_kernel_start();
    if (blockIdx.y >= *p.count) return;
    const Draw draw = p.draws[blockIdx.y];
    int first = blockIdx.x * WARPS * CHUNK, chunks = ceil_div(p.vocab_size, CHUNK);
    wait_for_earlier_kernels();

    float zeros = 0;  // unless a logit is not finite
    UNROLL for (int j = 0; j < PER_LANE; j++) {
        int i = j * THREADS + threadIdx.x, token = first + i;
        bool allowed = token < p.vocab_size && (!draw.mask || draw.mask[token / 32] >> token % 32 & 1);
        float logit = token < p.vocab_size ? p.logits[u64(blockIdx.y) * p.vocab_size + token] : 0;
        staged[i] = allowed ? logit : minus_infinity();
        zeros += logit * 0;
    }
    bool ruined = __syncthreads_or(zeros != 0);
    const float* divisors = (const float*)draw.adjusted + draw.adjustments;
    for (int j = threadIdx.x; j < draw.adjustments; j += THREADS) {
        u32 i = draw.adjusted[j] - first;
        if (i >= WARPS * CHUNK) continue;
        staged[i] = (staged[i] > 0 ? staged[i] / divisors[j] : staged[i] * divisors[j]) +
                    divisors[draw.adjustments + j];
    }
    __syncthreads();

    int chunk = blockIdx.x * WARPS + warp();
    if (chunk >= chunks) return;
    float scores[PER_LANE], top = minus_infinity(), mass = 0;
    UNROLL for (int j = 0; j < PER_LANE; j++) {
        scores[j] = fmaxf(staged[warp() * CHUNK + j * 32 + lane()], minus_infinity());  // NaN never wins
        top = fmaxf(top, scores[j]);
    }
    top = warp_max(top);
    u64 best = 0, index = u64(blockIdx.y) * chunks + chunk;
    UNROLL for (int j = 0; j < PER_LANE; j++) {
        int token = chunk * CHUNK + j * 32 + lane();
        float value = scaled(draw, scores[j], top);
        if (draw.temperature > 0) {
            p.scores[index * CHUNK + j * 32 + lane()] = scores[j];
            mass += __expf(value);
            value += noise(draw, token);
        }
        if (token < p.vocab_size) best = max(best, bid_of(value, token));
    }
    best = warp_max(best), mass = warp_sum(mass);
    int token = ~u32(best);
    if (lane() == 0)
        p.chunks[index] = {top, mass, value_of(best >> 32), ruined ? NO_TOKEN : token,
                           fmaxf(staged[token - first], minus_infinity())};
}
