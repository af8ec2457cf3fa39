/* Gated DeltaNet, a chunk of tokens at a time, so that the state is read twice for each chunk and not for each token.
 *
 * With S the state before the chunk, and D[t][s] the product of the decays after token s up to t, token t adds
 *     key[t] x U[t],  where U[t] = rate[t] * (value[t] - D[t][-1] * key[t] . S - sum over s < t of D[t][s] * (key[t] .
 * key[s]) * U[s]) and its result is found likewise. A chunk of one token is the plain recurrence.
 *
 * S is held as strips of columns, which are independent. The convolution's last inputs follow it. */
#pragma once

#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/strip.h"

enum { DELTA_CHUNK = LANES == 4 ? 8 : DELTA_MAX_CHUNK, CHUNK_VECTORS = DELTA_CHUNK / LANES };

/* A row has a query, a key and a value, each padded with zeros. */
struct chunk {
    const struct gdn_operands *job;
    struct delta_head head;
    int64_t start[DELTA_PARTS + 1], width;
    int count;
    float *taps;    /* [taps] rows */
    float *inputs;  /* [taps - 1 + count] rows */
    float *queries; /* [count][padded key_dim], and then as many keys */
    float *values;  /* [count][padded value_dim], which become the results */
    float *columns; /* [key_dim][DELTA_CHUNK]: the keys again */
    float rate[DELTA_CHUNK];
    float since_start[DELTA_CHUNK], until_end[DELTA_CHUNK]; /* D[t][-1], and D[last][t] */
    vfloat overlaps[2 * DELTA_CHUNK][CHUNK_VECTORS];        /* of each query and key with the keys, times D */
};

INLINE void gather_row(const struct chunk *c, const float *from, const int *first, float *row) {
    for (int part = 0; part < DELTA_PARTS; part++) {
        int64_t length = part == DELTA_VALUE ? c->job->shape.value_dim : c->job->shape.key_dim;
        for (int64_t i = 0; i < c->start[part + 1] - c->start[part]; i += LANES)
            store(row + c->start[part] + i,
                  i < length ? load_some(from + first[part] + i, length - i, 0) : (vfloat){0});
    }
}

/* Returns the sum of the squares. */
INLINE float convolve(const struct chunk *c, int64_t token, int part, float *out) {
    vfloat squares = {0};
    for (int64_t i = c->start[part]; i < c->start[part + 1]; i += LANES, out += LANES) {
        vfloat sum = {0};
        for (int64_t tap = 0; tap < c->job->shape.taps; tap++)
            sum += load(c->taps + tap * c->width + i) * load(c->inputs + (token + tap) * c->width + i);
        sum = times_sigmoid(sum, sum);
        store(out, sum);
        squares += sum * sum;
    }
    return sum_lanes(squares);
}

/* `rows` are the chunk's, and `ahead` more follow them. */
static void chunk_take_inputs(struct chunk *c, const float *rows, int ahead) {
    const struct delta_shape *shape = &c->job->shape;
    const int64_t stride = delta_row_floats(shape), key = c->start[1], value = c->width - 2 * key,
                  kept = shape->taps - 1;
    float *history = c->job->state + key * value;
    memcpy(c->inputs, history, sizeof(float) * kept * c->width);
    for (int64_t t = 0; t < c->count; t++)
        gather_row(c, rows + t * stride, c->head.column, c->inputs + (kept + t) * c->width);
    memcpy(history, c->inputs + c->count * c->width, sizeof(float) * kept * c->width);
    for (int64_t t = 0; t < c->count; t++) {
        prefetch_lines((uintptr_t)(rows + t * stride + c->head.gate), value * 4 / LINE_BYTES);
        for (int part = 0; t < ahead && part < DELTA_PARTS; part++)
            prefetch_lines((uintptr_t)(rows + (c->count + t) * stride + c->head.column[part]),
                           (c->start[part + 1] - c->start[part]) * 4 / LINE_BYTES);
        for (int64_t part = DELTA_QUERY; part <= DELTA_KEY; part++) {
            float *row = c->queries + (part * c->count + t) * key;
            float length = convolve(c, t, (int)part, row) + DELTA_LENGTH_EPSILON;
            float factor = 1 / sqrtf(part == DELTA_QUERY ? length * (float)shape->key_dim : length);
            for (int64_t i = 0; i < key; i += LANES) store(row + i, load(row + i) * factor);
        }
        convolve(c, t, DELTA_VALUE, c->values + t * value);
    }
}

/* Smaller products would be slow to multiply, and count for nothing. */
INLINE float unless_negligible(float matmul) {
    return matmul < 1e-18F ? 0 : matmul;
}

static void chunk_find_overlaps(struct chunk *c, const float *rows) {
    const struct gdn_operands *job = c->job;
    const int64_t key = c->start[1], count = c->count;
    const float *keys = c->queries + count * key;
    float(*overlaps)[DELTA_CHUNK] = (float(*)[DELTA_CHUNK])c->overlaps;
    if (count == 1) {
        vfloat sum = {0};
        for (int64_t i = 0; i < key; i += LANES) sum += load(c->queries + i) * load(keys + i);
        overlaps[0][0] = sum_lanes(sum);
    } else {
        for (int64_t i = 0; i < job->shape.key_dim; i++)
            for (int64_t s = 0; s < DELTA_CHUNK; s++)
                c->columns[i * DELTA_CHUNK + s] = s < count ? keys[s * key + i] : 0;
        strip_matmul((struct strip_operands){c->queries, key, 1, job->shape.key_dim, (vfloat *)c->columns, NULL,
                                             c->overlaps[0], NULL},
                     2 * count, CHUNK_VECTORS);
    }
    for (int64_t t = 0; t < count; t++, rows += delta_row_floats(&job->shape)) {
        float decay = delta_decay(rows[c->head.decay], job->decay_bias, job->decay_scale);
        c->rate[t] = logistic(rows[c->head.rate]);
        c->since_start[t] = unless_negligible(t ? c->since_start[t - 1] * decay : decay);
        c->until_end[t] = 1;
        for (int64_t s = 0; s < t; s++) {
            c->until_end[s] = unless_negligible(c->until_end[s] * decay);
            overlaps[t][s] *= c->until_end[s];
            overlaps[count + t][s] *= c->until_end[s];
        }
    }
}

static void chunk_update_strip(const struct chunk *c, int64_t column) {
    const int64_t key = c->start[1], value = c->width - 2 * key, count = c->count, key_dim = c->job->shape.key_dim;
    const float(*overlaps)[DELTA_CHUNK] = (const float(*)[DELTA_CHUNK])c->overlaps;
    vfloat *state = (vfloat *)(c->job->state + column * key), seen[2 * DELTA_CHUNK][2], updates[DELTA_CHUNK][2];
    strip_matmul((struct strip_operands){c->queries, key, 1, key_dim, state, NULL, seen[0], NULL}, 2 * count, 2);
    for (int64_t t = 0; t < count; t++) {
        vfloat *values = (vfloat *)(c->values + t * value + column), known[2], result[2];
        for (int v = 0; v < 2; v++)
            known[v] = seen[count + t][v] * c->since_start[t], result[v] = seen[t][v] * c->since_start[t];
        for (int64_t s = 0; s < t; s++) {
            UNROLLED
            for (int v = 0; v < 2; v++)
                known[v] += updates[s][v] * overlaps[count + t][s], result[v] += updates[s][v] * overlaps[t][s];
        }
        for (int v = 0; v < 2; v++) {
            updates[t][v] = (values[v] - known[v]) * c->rate[t];
            values[v] = result[v] + updates[t][v] * overlaps[t][t];
        }
    }
    for (int64_t i = 0; i < 2 * count; i++) updates[i / 2][i % 2] *= c->until_end[i / 2];
    const vfloat keep[2] = {splat(c->since_start[count - 1]), splat(c->since_start[count - 1])};
    strip_matmul((struct strip_operands){c->queries + count * key, 1, key, count, updates[0], keep, state, NULL},
                 key_dim, 2);
}

static void KERNEL(gated_delta_net)(const struct gdn_operands *job) {
    const struct delta_shape *shape = &job->shape;
    const int64_t key = delta_padded(shape->key_dim), value = delta_padded(shape->value_dim), width = 2 * key + value;
    const int64_t stride = delta_row_floats(shape);
    struct chunk c = {job, delta_head_of(shape, job->head), {0, key, 2 * key, width}, width, .taps = job->scratch};
    c.inputs = c.taps + shape->taps * width;
    c.queries = c.inputs + (shape->taps + DELTA_CHUNK) * width;
    c.values = c.queries + key * 2 * DELTA_CHUNK;
    c.columns = c.values + value * DELTA_CHUNK;
    for (int64_t tap = 0; tap < shape->taps; tap++)
        gather_row(&c, job->taps + tap * delta_channels(shape), c.head.channel, c.taps + tap * width);
    for (int64_t first = 0; first < job->tokens; first += c.count) {
        const float *rows = job->rows + first * stride;
        c.count = (int)min64(DELTA_CHUNK, job->tokens - first);
        chunk_take_inputs(&c, rows, (int)(job->tokens - first - c.count));
        chunk_find_overlaps(&c, rows);
        for (int64_t column = 0; column < shape->value_dim; column += STRIP_ROWS) chunk_update_strip(&c, column);
        for (int64_t t = 0; t < c.count; t++) {
            float *result = c.values + t * value, *out = job->out + (first + t) * job->out_stride;
            KERNEL(rms_norm)(result, job->norm, job->epsilon, result, shape->value_dim);
            for (int64_t i = 0; i < shape->value_dim; i += LANES) {
                vfloat gate = load_some(rows + t * stride + c.head.gate + i, shape->value_dim - i, 0);
                store_some(out + i, times_sigmoid(gate, gate) * load(result + i), shape->value_dim - i);
            }
        }
    }
}
