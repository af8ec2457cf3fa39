/* The rates that are assumed, and the time of a matmul: that of its reads or of its arithmetic, whichever is longer. */
#include "daemon/placement/rates.h"

#include <math.h>

#include "daemon/placement/piece_size.h"

struct rates rates_assumed(void) {
    struct rates rates = {.ram = 65e9};
    for (int type = 0; type < TYPE_ID_LIMIT; type++) rates.cpu[type] = (struct cpu_rate){rates.ram, 4e12};
    for (int device = 1; device < MAX_DEVICES; device++)
        rates.gpu[device] = (struct gpu_rates){.link = 25e9, .memory = 900e9, .attention = 135e12, .gemm = 170e12};
    return rates;
}

void rates_mark_types(const struct description *d, bool types[TYPE_ID_LIMIT]) {
    for (int type = 0; type < TYPE_ID_LIMIT; type++) types[type] = type == CPU_ATTENTION_TYPE;
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++) types[w->type] |= !w->vector;
}

static double matmul_seconds(const struct weight *weight, double tokens, double bytes, double operations) {
    if (tokens <= 0) return 0;
    return fmax((double)piece_size(weight, weight->rows, weight->cols) / bytes,
                2 * tokens * (double)(weight->rows * weight->cols) / operations);
}

double rates_cpu_seconds(const struct rates *rates, const struct weight *weight, double tokens) {
    const struct cpu_rate *rate = &rates->cpu[weight->type];
    return matmul_seconds(weight, tokens, rate->bytes, rate->operations);
}

/* A kernel of its own then reads each result as a float, and writes it in 16 bits for the next matmul. */
double rates_gpu_seconds(const struct gpu_rates *rates, const struct weight *weight, double tokens) {
    return matmul_seconds(weight, tokens, rates->memory, rates->gemm) +
           6 * tokens * (double)weight->rows / rates->memory;
}

double rates_seconds(const struct rates *rates, int device, const struct weight *weight, double tokens) {
    return device == DEVICE_HOST ? rates_cpu_seconds(rates, weight, tokens)
                                 : rates_gpu_seconds(&rates->gpu[device], weight, tokens);
}

double rates_cpu_expert_seconds(const struct rates *rates, const struct description *d, int layer, double tokens) {
    double seconds = 0;
    for (int m = 0; m < EXPERT_MATRICES; m++)
        seconds += rates_cpu_seconds(rates, d->layer[layer].of[expert_role(m)], tokens);
    return seconds;
}

double rates_gpu_expert_seconds(const struct gpu_rates *rates, const struct description *d, int layer, double tokens) {
    double seconds = 0;
    for (int m = 0; m < EXPERT_MATRICES; m++)
        seconds += rates_gpu_seconds(rates, d->layer[layer].of[expert_role(m)], tokens);
    return seconds;
}
