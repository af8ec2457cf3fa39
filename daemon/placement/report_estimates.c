/* The part of --plan's text that gives the expected speed, and the rates that it follows from. */
#include "daemon/placement/estimate.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/report.h"

static const struct weight *largest_weight(const struct description *d) {
    const struct weight *largest = d->weights;
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++)
        if (w->count * w->rows * w->cols > largest->count * largest->rows * largest->cols) largest = w;
    return largest;
}

static void print_rates(const struct description *d, const struct plan *plan, FILE *out) {
    const struct rates *rates = &plan->rates;
    enum weight_type type = largest_weight(d)->type;
    bool all_measured = true;
    for (int device = 0; device < plan->devices; device++) {
        if (!plan_uses(plan, device)) continue;
        bool measured = rates_are_measured(rates, device);
        const struct gpu_rates *gpu = &rates->gpu[device];
        all_measured = all_measured && measured;
        fprintf(out, "%s, %s: ", report_device_name(device), measured ? "measured" : "assumed");
        if (device == DEVICE_HOST)
            fprintf(out, "%s at %.1f GB/s in decode, and %.2f TOP/s in prefill\n", format_of(type)->name,
                    rates->cpu[type].bytes / 1e9, rates->cpu[type].operations / 1e12);
        else
            fprintf(out, "link %.1f GB/s, VRAM %.0f GB/s, GEMM %.0f TOP/s\n", gpu->link / 1e9, gpu->memory / 1e9,
                    gpu->gemm / 1e12);
    }
    if (!all_measured) fputs("Assumed rates are a desktop's with an RTX 4090; --measure times this machine.\n", out);
    if (plan->holder[HOLDER_DISK].experts) fputs("The disk is taken to be an NVMe SSD.\n", out);
    if (plan->followers) fputs("The other hosts are taken to be like this one, on 10 Gbit/s.\n", out);
}

static void print_hit_rates(const struct estimate *e, FILE *out) {
    if (e->hit_rate == 0) return;
    fprintf(out, "Decode is with the planned experts in VRAM, which hit %.0f%% at depth %d.\n", 100 * e->hit_rate,
            e->depth);
    int shown = 0;
    for (int i = 0; i < ESTIMATED_HIT_RATES; i++) {
        if (e->decode_at[i] == 0) continue;
        fprintf(out, "%s %.1f at %.0f%%",
                shown++ ? "," : "The expert cache follows the routing, and may hit more:", e->decode_at[i],
                100 * HIT_RATES[i]);
    }
    if (shown) fputs(". \"kmoe status\" shows its hits.\n", out);
}

void report_estimates(const struct problem *problem, const struct plan *plan, FILE *out) {
    struct estimates estimates = estimates_of(problem, plan);
    fprintf(out, "\nEstimated tokens a second, for one request without drafts:\n%8s", "depth");
    for (int p = 0; p < ESTIMATED_PROMPTS; p++) {
        char title[32];
        snprintf(title, sizeof title, "prefill of %d", estimates.prompt_tokens[p]);
        fprintf(out, " %17s", title);
    }
    fprintf(out, " %9s\n", "decode");
    for (const struct estimate *e = estimates.at; e < estimates.at + estimates.count; e++) {
        fprintf(out, "%8d", e->depth);
        for (int p = 0; p < ESTIMATED_PROMPTS; p++) fprintf(out, " %17.0f", e->prefill[p]);
        fprintf(out, " %9.1f\n", e->decode);
    }
    print_hit_rates(&estimates.at[0], out);
    fputc('\n', out);
    print_rates(problem->description, plan, out);
}
