/* The reference kernels: plain loops that say what every faster kernel must compute. */
#include "kernels/cpu/install.h"
#include "kernels/formats/blocks.h"
#include "kernels/formats/layout.h"

static float maximum_scalar(const float *values, int64_t count) {
    float largest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        if (isnan(values[i])) return NAN;
        if (values[i] > largest) largest = values[i];
    }
    return largest;
}

static void top_k_scalar(float *values, int count, int k, int32_t *places) {
    for (int32_t *best = places; best < places + k; best++) {
        *best = 0;
        for (int i = 1; i < count; i++)
            if (values[i] > values[*best]) *best = i;
        values[*best] = -INFINITY;
    }
}

static float exp_sum_scalar(const float *values, float shift, float scale, float *out, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += out[i] = expf((values[i] - shift) * scale);
    return (float)sum;
}

static float sum_squares_scalar(const float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    return (float)squares;
}

static void rms_norm_scalar(const float *values, const float *weights, float epsilon, float *out, int64_t count) {
    float factor = 1 / sqrtf(sum_squares_scalar(values, count) / (float)count + epsilon);
    for (int64_t i = 0; i < count; i++) out[i] = values[i] * factor * (weights ? weights[i] : 1);
}

static void gate_scalar(float *values, const float *gates, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] *= logistic(gates[i]);
}

/* NaN passes the limits. */
static void swiglu_scalar(struct gating gating, float *gate, const float *up, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float g = gate[i] > gating.limit ? gating.limit : gate[i];
        float u = fabsf(up[i]) > gating.limit ? copysignf(gating.limit, up[i]) : up[i];
        gate[i] = g / (1 + expf(-(gating.sharpness + gating.cubic * g * g) * g)) * (u + gating.shift);
    }
}

static void soft_cap_scalar(float *values, float cap, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = cap * tanhf(values[i] / cap);
}

static void accumulate_scalar(const float *values, float factor, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) out[i] += values[i] * factor;
}

static void rotate_scalar(float *values, const float *cos_sin, int64_t pairs, bool interleaved) {
    for (int64_t i = 0; i < pairs; i++) {
        float *x = interleaved ? values + 2 * i : values + i, *y = interleaved ? x + 1 : x + pairs;
        float cosine = cos_sin[i], sine = cos_sin[pairs + i], rotated = *x * cosine - *y * sine;
        *y = *x * sine + *y * cosine;
        *x = rotated;
    }
}

/* NaN is the largest. */
static float largest_magnitude(const float *values, int64_t count) {
    uint32_t bits = 0;
    for (int64_t i = 0; i < count; i++) bits = (uint32_t)max64(bits, float_bits(fabsf(values[i])));
    return float_from_bits(bits);
}

static void to_cache_scalar(enum cache_type type, const float *values, uint8_t *row, int64_t count) {
    if (type == CACHE_F16) format_of(TYPE_F16)->encode(values, row, count);
    for (int64_t first = 0; type == CACHE_Q8 && first < count; first += CACHE_GROUP) {
        int64_t end = min64(first + CACHE_GROUP, count);
        uint16_t bits = cache_scale(float_bits(largest_magnitude(values + first, end - first) / 127));
        float scale = bfloat_to_float(bits);
        store_u16(row + count + first / CACHE_GROUP * 2, bits);
        for (int64_t i = first; i < end; i++)
            row[i] = (uint8_t)(scale > 1e-30F && isfinite(scale) ? lrintf(values[i] * (1 / scale)) : 0);
    }
}

static float cached(enum cache_type type, const uint8_t *row, int64_t count, int64_t i) {
    if (type == CACHE_F16) return load_half(row + 2 * i);
    return (float)(int8_t)row[i] * bfloat_to_float(load_u16(row + count + i / CACHE_GROUP * 2));
}

static void from_cache_scalar(enum cache_type type, const uint8_t *row, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) out[i] = cached(type, row, count, i);
}

static void encode_f32_scalar(const float *values, void *out, int64_t count) {
    format_of(TYPE_F32)->encode(values, out, count);
}

static void encode_bf16_scalar(const float *values, void *out, int64_t count) {
    format_of(TYPE_BF16)->encode(values, out, count);
    if (count % 2) ((uint16_t *)out)[count] = 0;
}

/* Returns the scale. */
static float quantise(const float *values, int8_t *levels, int count) {
    float largest = largest_magnitude(values, count);
    bool usable = largest > 1e-30F && isfinite(largest);
    for (int i = 0; i < count; i++) levels[i] = (int8_t)(usable ? lrintf(values[i] * (127 / largest)) : 0);
    return largest / 127;
}

static int sum_levels(const int8_t *levels, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += levels[i];
    return sum;
}

static void encode_narrow_scalar(const float *values, void *out, int64_t count) {
    for (int64_t group = 0; group < count / 32; group++) {
        struct narrow_input *block = (struct narrow_input *)out + group / 8;
        int64_t g = group % 8;
        block->scales[g] = quantise(values + 32 * group, block->levels + 32 * g, 32);
        block->sums[g] = block->scales[g] * (float)sum_levels(block->levels + 32 * g, 32);
        for (int64_t i = 2 * g; i < 2 * g + 2; i++)
            block->nvfp4_offsets[i] =
                block->scales[g] * (float)(-NVFP4_CENTRE * sum_levels(block->levels + 16 * i, 16));
    }
}

static uint16_t run_peak(const int8_t *levels, int steps) {
    int64_t peak = 0;
    for (int first = 0; first < INPUT_BLOCK; first += 4 * steps) {
        int sums[2][2] = {0}; /* by the half of a step, and by sign */
        for (int i = first; i < first + 4 * steps; i++) {
            int *sum = &sums[i / 2 % 2][levels[i] < 0];
            peak = max64(peak, *sum += levels[i] < 0 ? -levels[i] : levels[i]);
        }
    }
    return (uint16_t)peak;
}

static void encode_wide_scalar(const float *values, void *out, int64_t count) {
    for (struct wide_input *block = out; count > 0; block++, values += INPUT_BLOCK, count -= INPUT_BLOCK) {
        block->scale = quantise(values, block->levels, INPUT_BLOCK);
        for (int64_t i = 0; i < 16; i++)
            block->sums_of_16[wide_sum_place((int)i)] = (int16_t)sum_levels(block->levels + 16 * i, 16);
        for (int64_t i = 0; i < 8; i++)
            block->sums_of_32[wide_sum_place((int)i)] = (int16_t)sum_levels(block->levels + 32 * i, 32);
        block->sum = (int16_t)sum_levels(block->levels, INPUT_BLOCK);
        for (int i = 0; i < RUN_PEAKS; i++) block->run_peaks[i] = run_peak(block->levels, 2 << i);
    }
}

/* At most INPUT_BLOCK weights, with the inputs from `input` on. */
static double dot_block(const float *weights, enum input_form form, const void *input, int64_t count) {
    const struct narrow_input *narrow = input;
    const struct wide_input *wide = input;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        float value = form == INPUT_F32      ? ((const float *)input)[i]
                      : form == INPUT_BF16   ? bfloat_to_float(((const uint16_t *)input)[i])
                      : form == INPUT_NARROW ? narrow->scales[i / 32] * (float)narrow->levels[i]
                                             : wide->scale * (float)wide->levels[i];
        sum += (double)weights[i] * value;
    }
    return sum;
}

static void matmul_scalar(const struct matmul *p) {
    enum weight_type type = p->matrix.type;
    for (int64_t r = 0; r < p->rows; r++) {
        int64_t row = p->first_row + r, within = row % PANEL_ROWS;
        const uint8_t *panel = (const uint8_t *)p->matrix.panels + matrix_bytes(type, row - within, p->matrix.cols);
        for (int t = 0; !p->add && t < p->tokens; t++) matmul_output(p, t)[r] = 0;
        for (int64_t col = 0; col < p->matrix.cols; col += INPUT_BLOCK) {
            struct matrix block = {panel + panel_bytes(type, col), type, PANEL_ROWS,
                                   min64(INPUT_BLOCK, p->matrix.cols - col), 0};
            float weights[INPUT_BLOCK];
            matrix_decode_row(&block, within, weights);
            for (int t = 0; t < p->tokens; t++) {
                double dot = dot_block(weights, p->form, matmul_input(p, t) + input_bytes(p->form, col), block.cols);
                matmul_output(p, t)[r] += matmul_factor(p, t) * (float)dot;
            }
        }
    }
}

static void attend_scalar(const struct attention *a) {
    for (int row = 0; row < a->tokens * a->heads; row++) {
        float *query = a->scratch, *out = head_row(&a->outputs, a->heads, row);
        float *log_sum = a->log_sums.values ? head_row(&a->log_sums, a->heads, row) : NULL;
        float opening;
        attention_gather_query(a, row, query);
        double largest = attention_opening(a, row, &opening), sum = opening;
        if (!a->resume) memset(out, 0, a->value_dim * sizeof *out);
        for (int k = attention_row_start(a, row); k < attention_row_end(a, row); k++) {
            const uint8_t *key = attention_key(a, k), *value = attention_value(a, k);
            double score = 0;
            for (int d = 0; d < a->key_dim; d++) score += (double)query[d] * cached(a->type, key, a->key_dim, d);
            double higher = fmax(largest, score), before = sum * exp(largest - higher), weight = exp(score - higher);
            largest = higher;
            sum = before + weight;
            for (int d = 0; d < a->value_dim; d++)
                out[d] = (float)((out[d] * before + weight * cached(a->type, value, attention_value_row(a), d)) / sum);
        }
        if (log_sum) *log_sum = (float)(largest + log(sum));
    }
}

/* One channel through the convolution and SiLU. `history` has its last inputs, the oldest first. */
static float convolve(const struct gdn_operands *r, int part, int channel, float input, float *history) {
    int64_t kept = r->shape.taps - 1, channels = delta_table_channels(&r->shape, part);
    float sum = r->taps[part][kept * channels + channel] * input;
    for (int64_t tap = 0; tap < kept; tap++) {
        sum += r->taps[part][tap * channels + channel] * history[tap];
        history[tap] = tap + 1 < kept ? history[tap + 1] : input;
    }
    return sum * logistic(sum);
}

static void gdn_scalar(const struct gdn_operands *r) {
    const int64_t keys = r->shape.key_dim, values = r->shape.value_dim;
    const struct delta_head head = delta_head_of(&r->shape, r->head);
    float *query = r->scratch, *key = query + keys, *value = key + keys, *decay = value + values;
    for (int64_t t = 0; t < r->tokens; t++) {
        const float *row = r->rows + t * delta_row_floats(&r->shape);
        float *history = r->state + keys * values, *out = r->out + t * r->out_stride;
        for (int part = 0; part < DELTA_PARTS; part++)
            for (int i = 0; i < (part == DELTA_VALUE ? values : keys); i++, history += r->shape.taps - 1)
                query[part * keys + i] = convolve(r, part, head.channel[part] + i, row[head.column[part] + i], history);
        double query_length = sqrtf(sum_squares_scalar(query, keys) + DELTA_LENGTH_EPSILON) * sqrt((double)keys);
        double key_length = sqrtf(sum_squares_scalar(key, keys) + DELTA_LENGTH_EPSILON);
        for (int64_t i = 0; i < keys; i++) {
            int64_t own = i % delta_decays(&r->shape);
            decay[i] = delta_decay(&r->shape, row[head.decay + own], r->decay_bias[own], r->decay_scale);
        }
        for (int64_t j = 0; j < values; j++) {
            float *column = r->state + j * keys;
            double known = 0, result = 0;
            for (int64_t i = 0; i < keys; i++) known += (column[i] *= decay[i]) * key[i] / key_length;
            double update = logistic(row[head.rate]) * (value[j] - known);
            for (int64_t i = 0; i < keys; i++)
                result += (column[i] += (float)(update * key[i] / key_length)) * query[i];
            out[j] = (float)(result / query_length);
        }
        rms_norm_scalar(out, r->norm, r->epsilon, out, values);
        for (int64_t j = 0; j < values; j++) out[j] *= delta_gate(&r->shape, row[head.gate + j]);
    }
}

static double scan_product(const struct scan *scan, int64_t token, int64_t head, int entry) {
    const float *query = scan->queries + (token * scan->heads + head) * scan->dim;
    const uint8_t *key = scan_key(scan, entry);
    double product = 0;
    for (int64_t i = 0; i < scan->dim; i++) product += (double)query[i] * load_half(key + 2 * i);
    return product;
}

static void scan_scalar(const struct scan *scan) {
    for (int t = 0; t < scan->tokens; t++)
        for (int k = 0; k < scan->count; k++) {
            double score = 0;
            for (int head = 0; head < scan->heads; head++) {
                double product = scan_product(scan, t, head, k);
                score += scan_weight(scan, t, head) * fmax(product, 0);
                if (!scan->group) continue;
                float *best = scan_scores(scan, t, head) + k / scan->group;
                if (k % scan->group == 0) *best = -INFINITY;
                if (scan->first + k < scan->end + t) *best = fmaxf(*best, (float)product);
            }
            if (!scan->group) scan_scores(scan, t, 0)[k] = (float)score;
        }
}

static int64_t burst_scalar(void) {
    enum { ROUNDS = 1 << 18 };
    static const float ones[INPUT_BLOCK] = {1};
    double sum = 0;
    for (int i = 0; i < ROUNDS; i += INPUT_BLOCK) {
        const float *volatile weights = ones;
        sum += dot_block(weights, INPUT_F32, ones, INPUT_BLOCK);
    }
    return (int64_t)sum * INPUT_BLOCK; /* each product is 1 */
}

void install_scalar(struct cpu_kernels *table) {
    table->maximum = maximum_scalar;
    table->top_k = top_k_scalar;
    table->exp_sum = exp_sum_scalar;
    table->rms_norm = rms_norm_scalar;
    table->sum_squares = sum_squares_scalar;
    table->gate = gate_scalar;
    table->swiglu = swiglu_scalar;
    table->soft_cap = soft_cap_scalar;
    table->accumulate = accumulate_scalar;
    install_scalar_gated_residual(table);
    table->rotate = rotate_scalar;
    table->to_cache = to_cache_scalar;
    table->from_cache = from_cache_scalar;
    table->encode[INPUT_F32] = encode_f32_scalar;
    table->encode[INPUT_BF16] = encode_bf16_scalar;
    table->encode[INPUT_NARROW] = encode_narrow_scalar;
    table->encode[INPUT_WIDE] = encode_wide_scalar;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        table->matmul[form] = matmul_scalar;
        table->burst[form] = burst_scalar;
    }
    table->attend = attend_scalar;
    table->gated_delta_net = gdn_scalar;
    table->scan = scan_scalar;
    install_scalar_ngram(table);
}
