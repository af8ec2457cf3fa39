/* What both kernels of Gated DeltaNet know of a value head: the form of its saved state, and its convolution. */
#pragma once

#include "kernels/cuda/launch.cuh"

void gated_delta_net_in_chunks(gpu_queue *queue, const gpu_gdn_operands *job);

/* A piece is 16 rows of S, which are channels of the key. */
constexpr int DELTA_PIECES = GPU_DELTA_VALUES / 16;

/* In a fifth of the instructions that logistic() takes. */
DEVICE_FUNCTION float times_logistic(float factor, float x) {
    return __fdividef(factor, 1 + __expf(-x));
}

struct DeltaState {
    const gpu_gdn_operands &job;
    int head, key, value; /* the last two are padded widths */

    DEVICE_FUNCTION DeltaState(const gpu_gdn_operands &operands, int index)
        : job(operands), head(index), key(delta_padded(job.shape.key_dim)), value(delta_padded(job.shape.value_dim)) {
    }

    DEVICE_FUNCTION const float *token_row(int64_t token) const {
        return job.rows + token * delta_row_floats(&job.shape);
    }

    DEVICE_FUNCTION float *saved(int64_t slot) const {
        return job.states + slot * job.state_stride + head * delta_head_floats(&job.shape);
    }

    /* A quarter of the first piece of one column. */
    DEVICE_FUNCTION float4 *saved_cells(int slot, int column, int quarter) const {
        return &as<float4>(saved(slot)) + (column * 4 + quarter);
    }

    DEVICE_FUNCTION int channels() const {
        return 2 * key + value;
    }

    DEVICE_FUNCTION int piece_stride() const {
        return value * 4;
    }
};

/* One channel of the query, the key or the value. Those of the padding give zeros. */
struct DeltaChannel {
    int column; /* in a token's row; -1 in the padding */
    int place;  /* of its newest input in the saved state; -1 past the padding */
    float taps[GPU_DELTA_TAPS], inputs[GPU_DELTA_TAPS]; /* the newest last */

    DEVICE_FUNCTION void start(const DeltaState &state, int part, int index, int slot) {
        const delta_shape &shape = state.job.shape;
        const bool used = index < (part == DELTA_VALUE ? shape.value_dim : shape.key_dim);
        const delta_head places = delta_head_of(&shape, state.head);
        auto of_part = [=](const auto &three) { return part == 0 ? three[0] : part == 1 ? three[1] : three[2]; };
        column = used ? of_part(places.column) + index : -1;
        place = index < (part == DELTA_VALUE ? state.value : state.key) ? state.key * (state.value + part) + index : -1;
        const float *table = used ? of_part(state.job.taps) + of_part(places.channel) + index : nullptr;
#pragma unroll
        for (int age = 0; age < GPU_DELTA_TAPS; age++) {
            int tap = shape.taps - 1 - age;
            taps[GPU_DELTA_TAPS - 1 - age] =
                used && tap >= 0 ? table[int64_t{tap} * delta_table_channels(&shape, part)] : 0;
            inputs[GPU_DELTA_TAPS - 1 - age] =
                used && tap > 0 && slot >= 0 ? state.saved(slot)[place + age * state.channels()] : 0;
        }
    }

    /* Takes the next token's input, and gives the SiLU of the convolution. */
    DEVICE_FUNCTION float convolve(float newest) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < GPU_DELTA_TAPS; tap++) {
            inputs[tap] = tap + 1 < GPU_DELTA_TAPS ? inputs[tap + 1] : newest;
            sum += taps[tap] * inputs[tap];
        }
        return times_logistic(sum, sum);
    }

    DEVICE_FUNCTION void save(const DeltaState &state, int slot) const {
        if (slot < 0 || place < 0) return;
        float *saved = state.saved(slot) + place;
#pragma unroll
        for (int age = 0; age < GPU_DELTA_TAPS - 1; age++, saved += state.channels())
            if (age < state.job.shape.taps - 1) *saved = inputs[GPU_DELTA_TAPS - 1 - age];
    }
};

DEVICE_FUNCTION float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
