// The convolution, the gated delta rule, the norm and the gate of `DeltaNet`. A block takes one value head of
// one span, keeps its matrix in registers, and goes token by token, so no bit depends on where a span ends.
//
// A piece of a slot has the matrices of one key head, as [member][row of a thread][thread][4 columns], and
// then the convolution's window. The window and the pending records are rings, indexed by position. Set by
// the host: KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, TAPS, TILED, RECORD_SIZE and PENDING_TOKENS.
#include "finishing.cuh"

constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
constexpr int WINDOW = TAPS - 1;
constexpr int MATRIX_FLOATS = KEY_SIZE * VALUE_SIZE;
constexpr int COMMITTED_FLOATS = SHARING * MATRIX_FLOATS + WINDOW * RECORD_SIZE;
constexpr int CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;          // that a block convolves
constexpr int CHUNK = CHANNELS + VALUE_SIZE > 512 ? 8 : 16;  // tokens in shared memory
constexpr int SPLIT = 8;                                     // lanes that share four columns of the matrix
constexpr int OWN_ROWS = KEY_SIZE / SPLIT;
constexpr float L2_EPSILON = 1e-6f;
static_assert(THREADS == VALUE_SIZE / 4 * SPLIT, "a thread takes four columns");

// Where the parts start in a record, and in a row of the layer's input.
constexpr int VALUE_FIELDS = 2 * KEY_SIZE, ALPHA_FIELDS = VALUE_FIELDS + SHARING * VALUE_SIZE;
constexpr int FIELDS = ALPHA_FIELDS + 2 * SHARING;
constexpr int VALUE_COLUMNS = 2 * KEY_HEADS * KEY_SIZE,
              GATE_COLUMNS = VALUE_COLUMNS + VALUE_HEADS * VALUE_SIZE;
constexpr int ALPHA_COLUMNS = GATE_COLUMNS + VALUE_HEADS * VALUE_SIZE,
              COLUMNS = ALPHA_COLUMNS + 2 * VALUE_HEADS;

// A span, with its `Slot`.
struct Passage {
    int first_token;  // among the step's
    int start;
    int end;
    int committed;
    int commits;
    int table;  // where the slot's pages begin among the step's
};

struct Recur {
    const int* count;
    const Passage* passages;
    const u64* pages;
    char* pool;
    int layer;
    int committed_pages;     // of a slot
    int committed_per_page;  // pieces
    int pending_per_page;
    const float* inputs;
    const float* taps;
    const float* decay_rates;
    const float* decay_biases;
    const float* gain;
    float epsilon;
    u32* arrivals;  // [span][key head], zero between launches
    Output output;
};

INLINE int key_head() { return blockIdx.y / SHARING; }
INLINE int member() { return blockIdx.y % SHARING; }
INLINE int value_head(int member) {
    return TILED ? member * KEY_HEADS + key_head() : key_head() * SHARING + member;
}

// As `DeltaNet.record_columns`.
INLINE int column_of(int field) {
    if (field < VALUE_FIELDS)
        return (field / KEY_SIZE * KEY_HEADS + key_head()) * KEY_SIZE + field % KEY_SIZE;
    if (int at = field - VALUE_FIELDS; field < ALPHA_FIELDS)
        return VALUE_COLUMNS + value_head(at / VALUE_SIZE) * VALUE_SIZE + at % VALUE_SIZE;
    int at = field - ALPHA_FIELDS;
    return ALPHA_COLUMNS + at / SHARING * VALUE_HEADS + value_head(at % SHARING);
}

// The block's piece of the slot, and through it the inputs from before the span.
struct History {
    const Passage& span;
    const float* inputs;
    float *matrix, *window, *pending;

    INLINE History(const Recur& p, const Passage& span)
        : span(span), inputs(p.inputs + u64(span.first_token) * COLUMNS) {
        int piece = p.layer * KEY_HEADS + key_head();
        auto page = [&](int index) { return (float*)(p.pool + p.pages[span.table + index]); };
        float* committed =
            page(piece / p.committed_per_page) + piece % p.committed_per_page * COMMITTED_FLOATS;
        matrix = committed + member() * MATRIX_FLOATS, window = committed + SHARING * MATRIX_FLOATS;
        pending = page(p.committed_pages + piece / p.pending_per_page) +
                  piece % p.pending_per_page * PENDING_TOKENS * RECORD_SIZE;
    }

    // One field of the records.
    struct Field {
        const Passage& span;
        const float* inputs;
        float *window, *pending;

        INLINE float* in_window(u32 position) const {
            return window + position % max(WINDOW, 1) * RECORD_SIZE;
        }
        INLINE float* in_pending(u32 position) const {
            return pending + position % PENDING_TOKENS * RECORD_SIZE;
        }

        INLINE float at(int position) const {
            const float* earlier = position >= span.committed ? in_pending(position) : in_window(position);
            const float* address =
                position >= span.start ? inputs + (position - span.start) * COLUMNS : earlier;
            return position < 0 ? 0 : *address;
        }
    };

    INLINE Field field(int index) const {
        return {span, inputs + column_of(index), window + index, pending + index};
    }

    // Keep the inputs that a later span needs. No block may read the old ones any more.
    INLINE void update() const {
        for (int index = threadIdx.x; index < FIELDS; index += THREADS) {
            Field own = field(index);
            for (int i = max(span.committed, span.commits - WINDOW); i < span.commits; i++)
                *own.in_window(i) = own.at(i);
            for (int i = max(span.commits, span.start); i < span.end; i++) *own.in_pending(i) = own.at(i);
        }
    }
};

struct __align__(16) Token {
    float convolved[CHANNELS];  // the query, the key and the value
    float result[VALUE_SIZE];
    float decay, rate;
};

INLINE void convolve(const Recur& p, const History& history, int first, int count, Token* tokens) {
    ROLLED for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
        int field = channel < VALUE_FIELDS ? channel : channel + member() * VALUE_SIZE;
        History::Field inputs = history.field(field);
        float seen[WINDOW + CHUNK], taps[TAPS];
        UNROLL for (int i = 0; i < WINDOW + CHUNK; i++)
            seen[i] = i < WINDOW + count ? inputs.at(first - WINDOW + i) : 0;
        UNROLL for (int tap = 0; tap < TAPS; tap++) taps[tap] = __ldg(p.taps + column_of(field) * TAPS + tap);
        UNROLL for (int i = 0; i < CHUNK; i++)
            if (i < count) {
                float sum = 0;
                UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(seen[i + tap], taps[tap], sum);
                tokens[i].convolved[channel] = silu(sum);
            }
    }
}

template <int SIZE>
INLINE float sum_of_squares(const float* numbers) {
    float sum = 0;
    UNROLL for (int i = 0; i < SIZE; i += 32)
        if (i + lane() < SIZE) sum = fmaf(numbers[i + lane()], numbers[i + lane()], sum);
    return warp_sum(sum);
}

// A warp scales one token's query and key, and works out its decay and rate.
INLINE void prepare(const Recur& p, const History& history, int position, Token& token) {
    int head = value_head(member());
    float alpha = history.field(ALPHA_FIELDS + member()).at(position) + __ldg(p.decay_biases + head);
    float beta = history.field(ALPHA_FIELDS + SHARING + member()).at(position);
    UNROLL for (int key = 0; key < 2; key++) {
        float* numbers = token.convolved + key * KEY_SIZE;
        float scale = rsqrtf((sum_of_squares<KEY_SIZE>(numbers) + L2_EPSILON) * (key ? 1 : KEY_SIZE));
        for (int i = lane(); i < KEY_SIZE; i += 32) numbers[i] *= scale;
    }
    float softplus = fmaxf(alpha, 0) + log1pf(expf(-fabsf(alpha)));
    if (lane() == 0) token.decay = expf(__ldg(p.decay_rates + head) * softplus), token.rate = sigmoid(beta);
}

// Four columns of some rows. Those come in pairs, so that the lanes of a column read a key without conflict.
struct Matrix {
    float numbers[OWN_ROWS][4] = {};

    static INLINE float of_row(const float* vector, int row) {
        float2 pair = ((const float2*)vector)[row / 2 * SPLIT + threadIdx.x % SPLIT];
        return row % 2 ? pair.y : pair.x;
    }

    INLINE void load(const float* from) {
        UNROLL for (int row = 0; row < OWN_ROWS; row++) {
            float4 four = ((const float4*)from)[row * THREADS + threadIdx.x];
            numbers[row][0] = four.x, numbers[row][1] = four.y, numbers[row][2] = four.z,
            numbers[row][3] = four.w;
        }
    }

    INLINE void store(float* into) const {
        UNROLL for (int row = 0; row < OWN_ROWS; row++)
            ((float4*)into)[row * THREADS + threadIdx.x] = {numbers[row][0], numbers[row][1], numbers[row][2],
                                                            numbers[row][3]};
    }

    INLINE float read(const float* vector, int column) const {
        float sum = 0;
        UNROLL for (int row = 0; row < OWN_ROWS; row++)
            sum = fmaf(of_row(vector, row), numbers[row][column], sum);
        return warp_sum<SPLIT>(sum);
    }

    INLINE void take_in(Token& token) {
        const float *query = token.convolved, *key = query + KEY_SIZE,
                    *value = key + KEY_SIZE + threadIdx.x / SPLIT * 4;
        float deltas[4], results[4];
        UNROLL for (int c = 0; c < 4; c++) deltas[c] = token.rate * (value[c] - token.decay * read(key, c));
        UNROLL for (int row = 0; row < OWN_ROWS; row++)
            UNROLL for (int c = 0; c < 4; c++)
                numbers[row][c] = fmaf(of_row(key, row), deltas[c], numbers[row][c] * token.decay);
        UNROLL for (int c = 0; c < 4; c++) results[c] = read(query, c);
        if (threadIdx.x % SPLIT == 0)
            ((float4*)token.result)[threadIdx.x / SPLIT] = {results[0], results[1], results[2], results[3]};
    }
};

// A warp normalises and gates one token's result.
INLINE void emit_result(const Recur& p, int row, const Token& token) {
    float scale = rsqrtf(sum_of_squares<VALUE_SIZE>(token.result) / VALUE_SIZE + p.epsilon);
    UNROLL for (int first = 0; first < VALUE_SIZE; first += 32) {
        int i = first + lane(), column = value_head(member()) * VALUE_SIZE + i;
        if (i >= VALUE_SIZE) break;
        float gate = silu(p.inputs[u64(row) * COLUMNS + GATE_COLUMNS + column]);
        emit(p.output, row, column, token.result[i] * scale * __ldg(p.gain + i) * gate, 1);
    }
}

// The heads of a rotation's block end together. Each starts at another token, so that all finish some units.
INLINE void hand_in_results(const Recur& p, const Passage& span) {
    int head = value_head(member()), count = span.end - span.start;
    constexpr int HEADS_TO_A_UNIT = ceil_div(OutputUnit::COLUMNS, VALUE_SIZE);
    int shift = head % HEADS_TO_A_UNIT * count / HEADS_TO_A_UNIT;
    for (int first = warp(); first < count; first += THREADS) {
        int own = first + lane() * WARPS;
        hand_in(p.output, span.first_token + (own + shift) % count, head * VALUE_SIZE,
                own < count ? VALUE_SIZE : 0);
    }
}

KERNEL(THREADS, 1) recur(const Recur p) {
    __shared__ Token tokens[CHUNK];
    let_next_kernel_start();
    if (blockIdx.x >= *p.count) return;
    const Passage span = p.passages[blockIdx.x];
    History history(p, span);
    if (warp() == 0 && span.committed) prefetch((const char*)history.matrix, 4 * MATRIX_FLOATS);

    wait_for_earlier_kernels();
    Matrix matrix;
    if (span.committed) matrix.load(history.matrix);
    ROLLED for (int first = span.committed; first < span.end; first += CHUNK) {
        int count = min(CHUNK, span.end - first);
        convolve(p, history, first, count, tokens);
        __syncthreads();
        for (int i = warp(); i < count; i += WARPS) prepare(p, history, first + i, tokens[i]);
        __syncthreads();
        ROLLED for (int i = 0; i < count; i++) {
            matrix.take_in(tokens[i]);
            if (first + i + 1 == span.commits) matrix.store(history.matrix);
        }
        __syncthreads();
        for (int i = max(0, span.start - first) + warp(); i < count; i += WARPS)
            emit_result(p, span.first_token + first + i - span.start, tokens[i]);
    }
    if (arrives_last(p.arrivals + blockIdx.x * KEY_HEADS + key_head(), SHARING)) history.update();
    if constexpr (FINISHES) hand_in_results(p, span);
}
