/* Gated DeltaNet and KDA for a prompt, 16 tokens at a time on the tensor cores. A block takes one value head.
 *
 * Let D(s, t) be the product of the decays of a chunk's tokens after s up to t, channel by channel, and D(t) that from
 * its start. With S the state before the chunk, token t has
 *   update[t] = rate[t] (value[t] - key[t] D(t) . S - sum over s < t of (key[t] D(s, t) . key[s]) update[s])
 *   result[t] = query[t] D(t) . S + sum over s <= t of (query[t] D(s, t) . key[s]) update[s]
 * and S becomes D(last) S + sum over s of key[s] D(s, last) x update[s]. No D is above 1, and none is divided by.
 *
 * Each warp keeps 16 columns of S in FP32, as the rows of its accumulators, so they are operands without a shuffle.
 * A chunk ends early at a token whose state is saved. */
#include "kernels/cuda/delta_state.cuh"
#include "kernels/cuda/mma.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int CHUNK = 16, WIDTH = GPU_DELTA_VALUES, THREADS = 2 * WIDTH, WARPS = THREADS / WARP, HALF = WARPS / 2;

/* A decay below exp(this) leaves nothing that FP32 shows, and would cost the sums of logarithms their precision. */
constexpr float MIN_LOG_DECAY = -30;

/* Rows are padded, so that those read together lie in different banks. */
using FloatRows = float[CHUNK][WIDTH + 4];
using HalfRows = __half[CHUNK][WIDTH + 8];
using HalfSquare = __half[CHUNK][CHUNK + 8];

struct alignas(16) ChunkShared {
    FloatRows queries, keys;
    FloatRows values[2];                        /* of two chunks in turn; results take their place */
    FloatRows log_decays;                       /* of D(t) */
    HalfRows early_queries, early_keys;         /* times D(t) */
    HalfRows late_keys;                         /* times D(t, last) */
    HalfSquare query_keys;                      /* [t][s]: query[t] D(s, t) . key[s] */
    HalfSquare solution;                        /* [t][s]: how much of value[s] - key[s] D(s) . S is in update[t] */
    float key_keys[CHUNK][CHUNK], rates[CHUNK]; /* [t][s]: key[t] D(s, t) . key[s] */
    float whole_decays[WIDTH];                  /* D(last) */
};

struct Chunk {
    int first, count;
    int slot; /* where the state after it is saved, or -1 */
};

/* 16 columns of S by 16 tokens or channels, as two accumulators. */
using Tile = float[2][4];

DEVICE_FUNCTION void to_operand(uint32_t (&a)[4], const Tile &tile) {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = two_halves(tile[i / 2][i % 2 * 2L], tile[i / 2][i % 2 * 2 + 1]);
}

/* sums += a b, where b is the 16 x 16 halves from column `first` of `rows`; or b's transpose is, if `BY_COLUMNS`. */
template <bool BY_COLUMNS, int PITCH>
DEVICE_FUNCTION void multiply(Tile &sums, const uint32_t (&a)[4], const __half (&rows)[CHUNK][PITCH], int first = 0) {
    const int lane = thread_index() % WARP, odd = lane / 8 % 2 * 8, late = lane / 16 * 8;
    uint32_t b[4];
    load_matrices<!BY_COLUMNS>(b, &rows[lane % 8 + (BY_COLUMNS ? late : odd)][first + (BY_COLUMNS ? odd : late)]);
    mma_f16(sums[0], a, b[0], b[1]);
    mma_f16(sums[1], a, b[2], b[3]);
}

DEVICE_FUNCTION float4 four_at(const FloatRows &rows, int token, int index) {
    return as<const float4>(&rows[token][4L * index]);
}

DEVICE_FUNCTION float4 decays_between(float4 early, float4 late) {
    return make_float4(__expf(late.x - early.x), __expf(late.y - early.y), __expf(late.z - early.z),
                       __expf(late.w - early.w));
}

/* A warp's 16 columns of S. Lane 4g + t has columns g and g + 8, and of each piece the rows from 4t to 4t + 3. */
struct Columns {
    const DeltaState &state;
    ChunkShared &shared;
    Tile cells[DELTA_PIECES];
    float unit[2]; /* of each column: a power of two, by which `cells` are multiplied to give S */

    static DEVICE_FUNCTION int column(int lower) {
        return thread_index() / WARP * 16 + thread_index() % WARP / 4 + 8 * lower;
    }

    DEVICE_FUNCTION bool exist() const {
        return column(0) < state.value;
    }

    /* Widths are padded to two pieces, which then take one branch. */
    template <typename Visit>
    DEVICE_FUNCTION void each_piece(Visit visit) {
#pragma unroll
        for (int piece = 0; piece < DELTA_PIECES; piece += 2)
            if (piece * 16 < state.key) visit(piece, cells[piece]), visit(piece + 1, cells[piece + 1]);
    }

    /* Calls visit(lower, element, token) for the eight elements that a lane has of a tile of tokens. */
    template <typename Visit>
    static DEVICE_FUNCTION void each_token(Tile &tile, Visit visit) {
#pragma unroll
        for (int i = 0; i < 8; i++) visit(i / 2 % 2, tile[i / 4][i % 4], i / 4 * 8 + thread_index() % 4 * 2 + i % 2);
    }

    static DEVICE_FUNCTION float4 get(const Tile &tile, int lower) {
        return make_float4(tile[0][2L * lower], tile[0][2 * lower + 1], tile[1][2L * lower], tile[1][2 * lower + 1]);
    }

    static DEVICE_FUNCTION void put(Tile &tile, int lower, float4 four) {
        tile[0][2L * lower] = four.x, tile[0][2 * lower + 1] = four.y;
        tile[1][2L * lower] = four.z, tile[1][2 * lower + 1] = four.w;
    }

    /* Calls visit(tile, lower, cells) with the place in a saved state of each four cells. */
    template <typename Visit>
    DEVICE_FUNCTION void each_saved(int slot, Visit visit) {
        if (slot < 0 || !exist()) return;
        float4 *saved = state.saved_cells(slot, column(0), thread_index() % 4);
        each_piece([&](int, Tile &tile) {
            visit(tile, 0, saved[0]);
            visit(tile, 1, saved[8 * 4L]);
            saved += state.piece_stride();
        });
    }

    DEVICE_FUNCTION void start(int slot) {
        unit[0] = unit[1] = 1;
        each_saved(slot, [](Tile &tile, int lower, float4 &saved) { put(tile, lower, saved); });
    }

    /* Brings the largest of a column's cells and values to below 1,024. Keys have unit length, so an update is at most
     * sqrt(128) + 17 times that, and every operand fits FP16. */
    DEVICE_FUNCTION void rescale(Tile &values, int lower) {
        auto largest = [=](const Tile &tile) {
            float4 four = get(tile, lower);
            return max(max(fabsf(four.x), fabsf(four.y)), max(fabsf(four.z), fabsf(four.w)));
        };
        float peak = 0;
        each_piece([&](int, Tile &tile) { peak = max(peak, largest(tile)); });
        peak = over_lanes(max(max(peak * unit[lower], largest(values)), 0x1p-60F), 4, Maximum());
        const uint32_t exponent = (__float_as_uint(peak) >> 23) - 9;
        const float inverse = __uint_as_float((254 - exponent) << 23), change = unit[lower] * inverse;
        unit[lower] = __uint_as_float(exponent << 23);
        put(values, lower, get(values, lower) * inverse);
        each_piece([&](int, Tile &tile) { put(tile, lower, get(tile, lower) * change); });
    }

    DEVICE_FUNCTION void advance(FloatRows &rows, int slot) {
        Tile values, known = {}, results = {}, updates = {};
        each_token(values, [&](int lower, float &value, int token) { value = rows[token][column(lower)]; });
        rescale(values, 0);
        rescale(values, 1);
        uint32_t a[4];
        each_piece([&](int piece, Tile &tile) {
            to_operand(a, tile);
            multiply<true>(known, a, shared.early_keys, 16 * piece);
            multiply<true>(results, a, shared.early_queries, 16 * piece);
        });
#pragma unroll
        for (int i = 0; i < 8; i++) values[i / 4][i % 4] -= known[i / 4][i % 4];
        to_operand(a, values);
        multiply<true>(updates, a, shared.solution);
        to_operand(a, updates);
        multiply<true>(results, a, shared.query_keys);
        each_piece([&](int piece, Tile &tile) {
            float4 decays = as<const float4>(&shared.whole_decays[16 * piece + thread_index() % 4 * 4]);
            put(tile, 0, get(tile, 0) * decays);
            put(tile, 1, get(tile, 1) * decays);
            multiply<false>(tile, a, shared.late_keys, 16 * piece);
        });
        each_token(results,
                   [&](int lower, float &result, int token) { rows[token][column(lower)] = result * unit[lower]; });
        each_saved(slot, [&](Tile &tile, int lower, float4 &saved) { saved = get(tile, lower) * unit[lower]; });
    }
};

/* A thread's two columns of the tokens' rows, which it loads a chunk ahead: a channel of the query and of the value in
 * the block's first half, and of the key and the decay in its second. Gated DeltaNet's one decay is every channel's. */
struct Inputs {
    const DeltaState &state;
    ChunkShared &shared;
    int end; /* of the run */
    DeltaChannel channels[2];
    int rate_column;
    float decay_bias, decay_scale;
    int first, slot;               /* of the fetched tokens; lane t has token t's slot */
    float fetched[2][CHUNK], rate; /* and its rate */

    static DEVICE_FUNCTION bool has_key() {
        return thread_index() >= WIDTH;
    }

    DEVICE_FUNCTION void start(int from_slot) {
        const gpu_gdn_operands &job = state.job;
        const int index = thread_index() % WIDTH, decay = job.shape.decay_rank ? index : 0;
        const delta_head places = delta_head_of(&job.shape, state.head);
        rate_column = places.rate;
        channels[0].start(state, has_key() ? DELTA_KEY : DELTA_QUERY, index, from_slot);
        if (!has_key()) return channels[1].start(state, DELTA_VALUE, index, from_slot);
        const bool used = index < job.shape.key_dim;
        channels[1].column = used ? places.decay + decay : -1;
        decay_bias = used ? job.decay_bias[state.head * delta_decays(&job.shape) + decay] : 0;
        decay_scale = job.decay_scale[state.head];
    }

    /* Past the run's end it takes the last token again, and in the padding column 0, so that no load has a condition.
     */
    DEVICE_FUNCTION void fetch(int from) {
        const int last = end - 1, own = min(from + thread_index() % CHUNK, last);
        const auto stride = static_cast<int>(delta_row_floats(&state.job.shape));
        first = from;
        slot = state.job.step.state_to[own];
        rate = state.token_row(own)[rate_column];
        const float *row = state.token_row(min(from, last));
        const float *inputs[2] = {row + max(channels[0].column, 0), row + max(channels[1].column, 0)};
#pragma unroll
        for (int t = 0, left = max(last - from, 0); t < CHUNK; t++) {
            const int at = min(t, left) * stride;
            fetched[0][t] = inputs[0][at];
            fetched[1][t] = inputs[1][at];
        }
    }

    /* It has no tokens at the run's end. */
    DEVICE_FUNCTION Chunk next_chunk() const {
        int count = __ffs(static_cast<int>(__ballot_sync(ALL_LANES, slot >= 0) | 1U << (CHUNK - 1)));
        return {first, min(count, end - first), __shfl_sync(ALL_LANES, slot, count - 1)};
    }

    /* Past the chunk's end, tokens are zeros and do not decay. */
    DEVICE_FUNCTION void convolve(int i, FloatRows &rows, const Chunk &chunk) {
        DeltaChannel ahead = channels[i];
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            const float value = ahead.convolve(fetched[i][t]);
            rows[t][thread_index() % WIDTH] = t < chunk.count ? value : 0;
            if (t < chunk.count) channels[i] = ahead;
        }
        channels[i].save(state, chunk.slot);
    }

    DEVICE_FUNCTION void store(const Chunk &chunk, FloatRows &values) {
        if (thread_index() < CHUNK) shared.rates[thread_index()] = logistic(rate);
        convolve(0, has_key() ? shared.keys : shared.queries, chunk);
        if (!has_key()) return convolve(1, values, chunk);
        /* The inputs go through shared memory, so that the long code of a decay need not be unrolled 16 times. */
        const int index = thread_index() % WIDTH;
#pragma unroll
        for (int t = 0; t < CHUNK; t++) shared.log_decays[t][index] = fetched[1][t];
        float sum = 0;
#pragma unroll 4
        for (int t = 0; t < CHUNK; t++) {
            float own = delta_log_decay(&state.job.shape, shared.log_decays[t][index], decay_bias, decay_scale);
            sum += t >= chunk.count ? 0 : own < MIN_LOG_DECAY ? MIN_LOG_DECAY : own;
            shared.log_decays[t][index] = sum;
        }
    }
};

/* Channels from 4 * lane, in the order of Columns' cells. */
DEVICE_FUNCTION void store_operand(HalfRows &rows, int token, float4 four) {
    const int lane = thread_index() % WARP;
    __half *pair = &rows[token][lane / 4 * 16 + lane % 4 * 2];
    as<uint32_t>(pair) = two_halves(four.x, four.y);
    as<uint32_t>(pair + 8) = two_halves(four.z, four.w);
}

/* A warp scales a token's query and key to unit length, and makes operands of them. */
DEVICE_FUNCTION void prepare_token(ChunkShared &shared, int token) {
    const int lane = thread_index() % WARP;
    float4 query = four_at(shared.queries, token, lane), key = four_at(shared.keys, token, lane);
    const float query_factor = rsqrtf(over_lanes(dot(query, query), WARP, Sum()) + DELTA_LENGTH_EPSILON);
    const float key_factor = rsqrtf(over_lanes(dot(key, key), WARP, Sum()) + DELTA_LENGTH_EPSILON);
    const float both = over_lanes(dot(query, key), WARP, Sum()) * query_factor * key_factor;
    as<float4>(&shared.queries[token][4L * lane]) = query = query * query_factor;
    as<float4>(&shared.keys[token][4L * lane]) = key = key * key_factor;
    const float4 own = four_at(shared.log_decays, token, lane), early = decays_between({}, own);
    store_operand(shared.early_queries, token, query * early);
    store_operand(shared.early_keys, token, key * early);
    store_operand(shared.late_keys, token, key * decays_between(own, four_at(shared.log_decays, CHUNK - 1, lane)));
    if (token == CHUNK - 1) as<float4>(&shared.whole_decays[4L * lane]) = early;
    if (lane >= token && lane < CHUNK) shared.query_keys[token][lane] = __float2half(lane == token ? both : 0);
}

/* A warp multiplies the pairs s < t whose highest different bit is `span`. A multiple of `span` lies between them, at
 * which D(s, t) splits into a factor for each side. The eight later keys and their queries are the rows of A. */
DEVICE_FUNCTION void multiply_pairs(ChunkShared &shared, int span, int key_width) {
    auto earlier = [=](int i) { return i + (i & -span); };
    const int g = thread_index() % WARP / 4, t = thread_index() % 4;
    const int early = earlier(g), late = early + span, middle = early | (span - 1);
    float sums[4] = {};
    for (int first = 0; first < key_width / 4; first += 8) {
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const int at = first + 2 * t + step;
            const float4 split = four_at(shared.log_decays, middle, at);
            const float4 after = decays_between(split, four_at(shared.log_decays, late, at));
            const float4 key = four_at(shared.keys, late, at) * after,
                         query = four_at(shared.queries, late, at) * after;
            const float4 b =
                four_at(shared.keys, early, at) * decays_between(four_at(shared.log_decays, early, at), split);
            const uint32_t a[4] = {two_halves(key.x, key.y), two_halves(query.x, query.y), two_halves(key.z, key.w),
                                   two_halves(query.z, query.w)};
            mma_f16(sums, a, two_halves(b.x, b.y), two_halves(b.z, b.w));
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if ((g ^ (2 * t + i)) >= span) continue;
        shared.key_keys[late][earlier(2 * t + i)] = sums[i];
        shared.query_keys[late][earlier(2 * t + i)] = __float2half(sums[2 + i]);
    }
}

/* One column of the solution, by forward substitution. Its stores come last, so that no load waits for one. */
DEVICE_FUNCTION void solve(ChunkShared &shared, int column) {
    float found[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        float known = 0;
#pragma unroll
        for (int s = 0; s < t; s++) known += shared.key_keys[t][s] * found[s];
        found[t] = shared.rates[t] * (t == column ? 1 : -known);
    }
#pragma unroll
    for (int t = 0; t < CHUNK; t++) shared.solution[t][column] = __float2half(found[t]);
}

/* The results' RMSNorm and gate. Each warp of the block's second half has four tokens, and eight lanes share one. */
struct Outputs {
    static constexpr int LANES = WIDTH / CHUNK, EACH = WIDTH / 4 / LANES;
    const DeltaState &state;
    const Chunk &chunk;
    float4 gates[EACH];

    static DEVICE_FUNCTION int token() {
        return thread_index() % WIDTH / LANES;
    }

    /* Of a head's values, this lane has [i * LANES] from here on. */
    static DEVICE_FUNCTION const float4 *own(const float *values) {
        return &as<const float4>(values) + thread_index() % LANES;
    }

    template <typename Visit>
    DEVICE_FUNCTION void each_four(Visit visit) const {
        const int end = token() < chunk.count ? state.job.shape.value_dim / 4 - thread_index() % LANES : 0;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (i * LANES < end) visit(i, i * LANES);
    }

    DEVICE_FUNCTION void fetch(int gate_column) {
        const float4 *from = own(state.token_row(chunk.first + token()) + gate_column);
        each_four([&](int i, int at) { gates[i] = from[at]; });
    }

    DEVICE_FUNCTION void finish(const FloatRows &all_results) const {
        const gpu_gdn_operands &job = state.job;
        const delta_shape &shape = job.shape;
        const float4 *results = own(all_results[token()]), *norm = own(job.norm);
        const int64_t row = int64_t{chunk.first + token()} * shape.value_heads + state.head;
        float4 *out = &as<float4>(job.out + row * shape.value_dim) + thread_index() % LANES;
        float sum = 0;
        each_four([&](int, int at) { sum += dot(results[at], results[at]); });
        /* The results lack their division by sqrt(key_dim). */
        const float factor = rsqrtf(over_lanes(sum, LANES, Sum()) / static_cast<float>(shape.value_dim) +
                                    job.epsilon * static_cast<float>(shape.key_dim));
        auto gate = [&](float x) { return times_logistic(shape.sigmoid_gate ? 1 : x, x); };
        each_four([&](int i, int at) {
            out[at] = results[at] * factor * norm[at] *
                      make_float4(gate(gates[i].x), gate(gates[i].y), gate(gates[i].z), gate(gates[i].w));
        });
    }
};

/* The grid is heads by runs. Each turn of the loop prepares one chunk, and takes the one before it to its end. */
__global__ void __launch_bounds__(THREADS, 1) gated_delta_chunks(const __grid_constant__ gpu_gdn_operands job) {
    auto &shared = as<ChunkShared>(dynamic_shared);
    await_earlier_kernels();
    /* The shuffle tells the compiler that a branch on this keeps the warp together. */
    const int warp = __shfl_sync(ALL_LANES, thread_index() / WARP, 0);
    const int start = static_cast<int>(blockIdx.y) * job.run_tokens;
    const DeltaState state(job, static_cast<int>(blockIdx.x));
    const int gate_column = delta_head_of(&job.shape, state.head).gate;
    Columns columns = {state, shared, {}, {}};
    Inputs inputs = {state, shared, start + job.run_tokens, {}, 0, 0, 0, 0, 0, {}, 0};
    inputs.start(job.step.state_from[start]);
    inputs.fetch(start);
    columns.start(job.step.state_from[start]);
    Chunk before = {start, 0, -1};
    for (int turn = 0;; turn ^= 1) {
        const Chunk next = inputs.next_chunk();
        /* A scheduler has a warp of each half, so one uses its tensor core while the other convolves. */
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            if (half != warp / HALF)
                inputs.store(next, shared.values[turn]);
            else if (before.count && columns.exist())
                columns.advance(shared.values[turn ^ 1], before.slot);
        }
        inputs.fetch(next.first + next.count);
        __syncthreads();
        if (next.count) prepare_token(shared, warp), prepare_token(shared, WARPS + warp);
        __syncthreads();
        Outputs outputs = {state, before, {}};
        if (warp >= HALF)
            outputs.fetch(gate_column);
        else if (next.count)
            multiply_pairs(shared, 1 << warp, state.key);
        __syncthreads();
        if (warp >= HALF)
            outputs.finish(shared.values[turn ^ 1]);
        else if (next.count && thread_index() < CHUNK)
            solve(shared, thread_index());
        if (!next.count) return;
        __syncthreads();
        before = next;
    }
}
} // namespace

void open_gated_delta_net(gpu_queue *queue) {
    gpu_note(queue, cudaFuncSetAttribute(gated_delta_chunks, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         sizeof(ChunkShared)));
}

void gated_delta_net_in_chunks(gpu_queue *queue, const gpu_gdn_operands *job) {
    launch(queue, gated_delta_chunks, dim3(job->shape.value_heads, job->runs), THREADS, sizeof(ChunkShared), *job);
}
