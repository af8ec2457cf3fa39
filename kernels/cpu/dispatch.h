/* The table of CPU kernels, and its choice at run time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/gated_delta_net.h"
#include "kernels/cpu/gated_residual.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/scan.h"
#include "kernels/gating.h"
#include "kernels/ngram.h"

struct cpu_kernels {
    const char *isa;  /* as --isa takes it */
    const char *name; /* with the extensions in use, as in "avx512+vnni" */

    /* The largest value, or NaN if any is NaN. */
    float (*maximum)(const float *values, int64_t count);
    /* The places of the k largest values, largest first, and of equal ones the earliest. Those become -inf. At least k
     * are above that, and none is NaN. */
    void (*top_k)(float *values, int count, int k, int32_t *places);
    /* out[i] = exp((values[i] - shift) * scale), where no exponent is above 0 and -inf gives 0; returns their sum.
     * `out` may be `values`. */
    float (*exp_sum)(const float *values, float shift, float scale, float *out, int64_t count);
    /* RMSNorm: out = values * weights / sqrt(mean(values^2) + epsilon). `out` may be `values`, and `weights` NULL. */
    void (*rms_norm)(const float *values, const float *weights, float epsilon, float *out, int64_t count);
    float (*sum_squares)(const float *values, int64_t count);
    /* values *= sigmoid(gates) */
    void (*gate)(float *values, const float *gates, int64_t count);
    /* SwiGLU or GeGLU. Leaves its result in `gate`. */
    void (*swiglu)(struct gating gating, float *gate, const float *up, int64_t count);
    /* values = cap * tanh(values / cap) */
    void (*soft_cap)(float *values, float cap, int64_t count);
    /* out += values * factor */
    void (*accumulate)(const float *values, float factor, float *out, int64_t count);
    /* For one of the gated residual streams. The first returns what RMSNorm has multiplied the values by. */
    float (*norm_stream)(const struct stream_norm *operands);
    void (*gate_stream)(const struct stream_gate *operands);
    /* RoPE: rotates pair i by the angle whose cosine is cos_sin[i] and whose sine is cos_sin[pairs + i]. */
    void (*rotate)(float *values, const float *cos_sin, int64_t pairs, bool interleaved);
    /* To and from a row of `count` values. F16 saturates. */
    void (*to_cache)(enum cache_type type, const float *values, uint8_t *row, int64_t count);
    void (*from_cache)(enum cache_type type, const uint8_t *row, float *out, int64_t count);

    /* Each writes input_bytes(form, count); the quantised forms take whole blocks of 32 or 256. */
    void (*encode[INPUT_FORM_COUNT])(const float *values, void *out, int64_t count);
    void (*matmul[INPUT_FORM_COUNT])(const struct matmul *matmul);
    void (*attend)(const struct attention *attention);
    void (*gated_delta_net)(const struct gdn_operands *gdn_operands);
    void (*scan)(const struct scan *scan);
    /* For one stream of one token. The first fills in its gate and factor. The second adds to the stream, once all of
     * the slice's tokens have theirs. */
    void (*ngram_gate)(const struct ngram_slice *slice, int token, int stream);
    void (*ngram_add)(const struct ngram_slice *slice, int token, int stream);

    /* Each keeps the instructions for its form as busy as they can be, on nothing, and returns its multiply-adds. */
    int64_t (*burst[INPUT_FORM_COUNT])(void);

    /* From so many tokens on, inputs are BF16: for BF16 weights, and for FP8 and narrow ones. 0 is never. */
    int bf16_tokens, widening_tokens;
    /* From so many tokens on, wide weights are rounded to bytes with one scale for each block. 0 is never. */
    int rounding_tokens;
    /* From so many rows on, attention over many keys rounds its operands to BF16. 0 is never. */
    int bf16_attention_rows;
};

/* The form in which so many tokens give their activations to a matrix of this type. */
enum input_form cpu_input_form(const struct cpu_kernels *kernels, enum weight_type type, int tokens);

/* The best kernels of the instruction set `isa`, or of any if it is NULL. NULL if this CPU lacks it, or it has no
 * kernels. */
const struct cpu_kernels *cpu_kernels_choose(const char *isa);

/* NULL, or why there are no kernels for an instruction set that this CPU has. */
const char *cpu_kernels_withheld(void);

/* Every table that this CPU can run, from the scalar one up; NULL past the last. */
const struct cpu_kernels *cpu_kernels_at(int index);
