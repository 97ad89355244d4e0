// Attention for one head of one token, over its share of the positions. Each SIMD group takes a position at a
// time, four channels to a lane, and keeps a running softmax; the threadgroup then merges those.
//
// A token sees its span's stored positions, then perhaps one carried over from the step before, and then
// the rows of this step up to its own.

constexpr int QUADS = (HEAD_SIZE + 127) / 128;
constexpr float LOWEST = -1e30f;
const uint lane = thread_index_in_simdgroup, team = simdgroup_index_in_threadgroup;
const uint head = threadgroup_position_in_grid.x, kv_head = head / (HEADS / KV_HEADS);
const uint row = threadgroup_position_in_grid.y;
const uint split = threadgroup_position_in_grid.z, splits = threadgroups_per_grid.z;
const uint table = plan[4 * row], stored = plan[4 * row + 1], carried = plan[4 * row + 2];
const uint first_row = plan[4 * row + 3], seen = stored + carried + row - first_row + 1;
const uint layer = place[0], layers = place[1];

// A lane beyond the end of the head reads channel 0, with a query of zero.
uint channels[QUADS];
float4 query[QUADS], sum[QUADS];
for (int q = 0; q < QUADS; q++) {
    const uint channel = 4 * (32 * uint(q) + lane);
    const bool inside = channel < uint(HEAD_SIZE);
    const float scale = inside ? metal::rsqrt(float(HEAD_SIZE)) : 0.0f;
    channels[q] = inside ? channel : 0u;
    sum[q] = float4(0.0f);
    for (uint i = 0; i < 4; i++) {
        query[q][i] = scale * static_cast<float>(queries[(row * HEADS + head) * HEAD_SIZE + channels[q] + i]);
    }
}

float peak = LOWEST, total = 0.0f;
for (uint position = split * SIMDS + team; position < seen; position += splits * SIMDS) {
    float4 key[QUADS], value[QUADS];
    float score = 0.0f;
    for (int q = 0; q < QUADS; q++) {
        if (position < stored) {
            const uint page = plan[table + position / PAGE_TOKENS], slot = position % PAGE_TOKENS;
            read_page(pool, page, layer, layers, kv_head, slot, channels[q], key[q], value[q]);
        } else {
            const bool is_carried = position < stored + carried;
            const uint source = is_carried ? row : first_row + position - stored - carried;
            const uint at = (source * KV_HEADS + kv_head) * HEAD_SIZE + channels[q];
            key[q] = read_halves((is_carried ? carried_keys : keys) + at);
            value[q] = read_halves((is_carried ? carried_values : values) + at);
        }
        score += metal::dot(query[q], key[q]);
    }
    score = metal::simd_sum(score);
    const float raised = metal::max(peak, score);
    const float decay = metal::fast::exp(peak - raised), share = metal::fast::exp(score - raised);
    for (int q = 0; q < QUADS; q++) sum[q] = sum[q] * decay + value[q] * share;
    total = total * decay + share;
    peak = raised;
}

threadgroup float sums[SIMDS * HEAD_SIZE];
threadgroup float peaks[SIMDS];
threadgroup float totals[SIMDS];
for (int q = 0; q < QUADS; q++) {
    if (4 * (32 * uint(q) + lane) < uint(HEAD_SIZE)) {
        for (uint i = 0; i < 4; i++) sums[team * HEAD_SIZE + channels[q] + i] = sum[q][i];
    }
}
if (lane == 0) {
    peaks[team] = peak;
    totals[team] = total;
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

const uint own_channel = 32 * team + lane, result = (row * HEADS + head) * splits + split;
if (own_channel < uint(HEAD_SIZE)) {
    for (int s = 0; s < SIMDS; s++) peak = metal::max(peak, peaks[s]);
    float merged = 0.0f;
    total = 1e-30f;  // a split may have no position at all
    for (int s = 0; s < SIMDS; s++) {
        const float decay = metal::fast::exp(peaks[s] - peak);
        merged += decay * sums[uint(s) * HEAD_SIZE + own_channel];
        total += decay * totals[s];
    }
    mixed[result * HEAD_SIZE + own_channel] = static_cast<T>(merged / total);
    if (own_channel == 0) log_totals[result] = peak + metal::log(total);
}
