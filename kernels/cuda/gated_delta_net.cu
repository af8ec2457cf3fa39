/* Gated DeltaNet and KDA for decode. A block takes one value head through a sequence's few tokens, one by one, with
 * the state in its registers.
 *
 * Four threads share a column of S. Each thread also has one channel of the convolution: of the query, the key or the
 * value, which are padded with zeros. Up to 8 tokens are convolved first, so that the recurrence itself has no barrier.
 */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/delta_state.cuh"
#include "kernels/cuda/runs.cuh"

namespace {
constexpr int SHARING = 4;

template <bool KDA>
struct DeltaShared {
    float4 rows[GPU_FEW_TOKENS][DELTA_PARTS][GPU_DELTA_VALUES / 4]; /* the value gives way to the result */
    float4 decays[GPU_FEW_TOKENS][KDA ? GPU_DELTA_VALUES / 4 : 1];  /* without KDA, only the first value is used */
    float factors[GPU_FEW_TOKENS][2], rates[GPU_FEW_TOKENS];

    DEVICE_FUNCTION float *row(int t, int part) {
        return &rows[t][part][0].x;
    }
};

template <bool KDA>
struct Head : DeltaState {
    DeltaShared<KDA> &shared;
    delta_head places;
    float4 cells[DELTA_PIECES];
    DeltaChannel channel;

    DEVICE_FUNCTION float4 &own_cells(int slot, int piece) const {
        return saved_cells(slot, thread_index() / SHARING, thread_index() % SHARING)[piece * piece_stride()];
    }

    DEVICE_FUNCTION bool has_piece(int piece) const {
        return piece * SHARING * 4 < key && thread_index() < SHARING * value;
    }

    DEVICE_FUNCTION void start(int slot) {
#pragma unroll
        for (int piece = 0; piece < DELTA_PIECES; piece++)
            cells[piece] = slot >= 0 && has_piece(piece) ? own_cells(slot, piece) : float4{};
        if (thread_index() < channels()) channel.start(*this, own_part(), thread_index() - own_part() * key, slot);
    }

    DEVICE_FUNCTION int own_part() const {
        return min(thread_index() / key, int{DELTA_VALUE});
    }

    DEVICE_FUNCTION void convolve(int first, int count) {
        if (thread_index() >= channels()) return;
        const int part = own_part(), index = thread_index() - part * key;
        for (int t = 0; t < count; t++) {
            shared.row(t, part)[index] =
                channel.convolve(channel.column < 0 ? 0 : token_row(first + t)[channel.column]);
            channel.save(*this, job.step.state_to[first + t]);
        }
    }

    DEVICE_FUNCTION void find_decays_and_rates(int first, int count) const {
        const int width = KDA ? key : 1, used = delta_decays(&job.shape);
        for (int i = thread_index(); i < count * width; i += block_threads()) {
            int t = i / width, at = i % width;
            (&shared.decays[t][0].x)[at] = at < used
                                               ? delta_decay(&job.shape, token_row(first + t)[places.decay + at],
                                                             job.decay_bias[head * used + at], job.decay_scale[head])
                                               : 0;
        }
        if (thread_index() < count)
            shared.rates[thread_index()] = logistic(token_row(first + thread_index())[places.rate]);
    }

    /* The whole warp calls it. */
    static DEVICE_FUNCTION float squares(const float *row, int width) {
        float sum = 0;
        for (int i = thread_index() % WARP; i < width; i += WARP) sum += row[i] * row[i];
        return over_lanes(sum, WARP, Sum());
    }

    DEVICE_FUNCTION void measure(int count) const {
        for (int i = thread_index() / WARP; i < 2 * count; i += block_threads() / WARP) {
            float length = squares(shared.row(i / 2, i % 2), key) + DELTA_LENGTH_EPSILON;
            if (thread_index() % WARP == 0)
                shared.factors[i / 2][i % 2] =
                    rsqrtf(i % 2 == DELTA_QUERY ? length * static_cast<float>(job.shape.key_dim) : length);
        }
    }

    DEVICE_FUNCTION void advance(int t, int slot) {
        const float4 *query = shared.rows[t][DELTA_QUERY] + thread_index() % SHARING;
        const float4 *keys = shared.rows[t][DELTA_KEY] + thread_index() % SHARING;
        float *own = shared.row(t, DELTA_VALUE) + thread_index() / SHARING;
        const float decay = KDA ? 1 : shared.decays[t][0].x;
        float wanted = *own, factor = shared.factors[t][DELTA_KEY], known = 0, result = 0;
#pragma unroll
        for (int piece = 0, at = 0; piece < DELTA_PIECES; piece++, at += SHARING) {
            if (!has_piece(piece)) continue;
            if constexpr (KDA) {
                float4 &c = cells[piece], kept = shared.decays[t][at + thread_index() % SHARING];
                c = {c.x * kept.x, c.y * kept.y, c.z * kept.z, c.w * kept.w};
            }
            known += dot(cells[piece], keys[at]);
        }
        float update = shared.rates[t] * (wanted - over_lanes(known, SHARING, Sum()) * decay * factor) * factor;
#pragma unroll
        for (int piece = 0, at = 0; piece < DELTA_PIECES; piece++, at += SHARING) {
            if (!has_piece(piece)) continue;
            cells[piece] = cells[piece] * decay + keys[at] * update;
            result += dot(cells[piece], query[at]);
            if (slot >= 0) own_cells(slot, piece) = cells[piece];
        }
        result = over_lanes(result, SHARING, Sum());
        __syncwarp(); /* a shuffle does not order the other lanes' reads of `own` */
        if (thread_index() % SHARING == 0) *own = result * shared.factors[t][DELTA_QUERY];
    }

    DEVICE_FUNCTION void finish(int first, int count) const {
        int width = job.shape.value_dim;
        for (int t = thread_index() / WARP; t < count; t += block_threads() / WARP) {
            const float *result = shared.row(t, DELTA_VALUE), *gates = token_row(first + t) + places.gate;
            float factor = rsqrtf(squares(result, width) / static_cast<float>(width) + job.epsilon);
            float *out = job.out + (int64_t{first + t} * job.shape.value_heads + head) * width;
            for (int i = thread_index() % WARP; i < width; i += WARP)
                out[i] = result[i] * factor * job.norm[i] * delta_gate(&job.shape, gates[i]);
        }
    }
};

/* The grid is heads by runs. */
template <bool KDA>
__global__ void __launch_bounds__(SHARING *GPU_DELTA_VALUES)
    gated_delta_net(const __grid_constant__ gpu_gdn_operands job, const __grid_constant__ Runs runs) {
    __shared__ DeltaShared<KDA> shared;
    await_earlier_kernels();
    const int index = static_cast<int>(blockIdx.x);
    const Run run = runs.at(static_cast<int>(blockIdx.y));
    Head<KDA> head = {{job, index}, shared, delta_head_of(&job.shape, index), {}, {}};
    head.start(job.step.state_from[run.first]);
    for (int first = run.first, end = first + run.tokens; first < end; first += GPU_FEW_TOKENS) {
        const int count = min(end - first, int{GPU_FEW_TOKENS});
        if (first > run.first) __syncthreads();
        head.convolve(first, count);
        head.find_decays_and_rates(first, count);
        __syncthreads();
        head.measure(count);
        __syncthreads();
        for (int t = 0; head.has_piece(0) && t < count; t++) head.advance(t, job.step.state_to[first + t]);
        __syncthreads();
        head.finish(first, count);
    }
}

void launch_steps(gpu_queue *queue, const gpu_gdn_operands &job, const Runs &runs) {
    int64_t key = delta_padded(job.shape.key_dim), value = delta_padded(job.shape.value_dim);
    launch(queue, job.shape.decay_rank ? gated_delta_net<true> : gated_delta_net<false>,
           dim3(job.shape.value_heads, runs.all.runs), max64(SHARING * value, 2 * key + value), 0, job, runs);
}
} // namespace

void gpu_gated_delta_net(gpu_queue *queue, const gpu_gdn_operands *job) {
    GPU_ENFORCE(gpu_gated_delta_net_violation(job));
    if (job->run_tokens > GPU_FEW_TOKENS) return gated_delta_net_in_chunks(queue, job);
    launch_steps(queue, *job, Runs(job->runs, job->run_tokens));
}

void gpu_gated_delta_net_ragged(gpu_queue *queue, const gpu_gdn_operands *job, gpu_ragged_runs runs) {
    gpu_gdn_operands ragged = *job;
    ragged.runs = runs.runs, ragged.run_tokens = Runs(runs).longest;
    GPU_ENFORCE(gpu_ragged_violation(runs));
    GPU_ENFORCE(gpu_gated_delta_net_violation(&ragged));
    launch_steps(queue, ragged, Runs(runs));
}
