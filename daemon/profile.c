/* kmoed --profile: one prompt and a short reply, with the time of each operation. */
#include "daemon/profile.h"

#include <stdlib.h>

#include "daemon/backend/cpu/profiler.h"
#include "daemon/engine/sampler.h"
#include "proto/support/clock.h"

enum { REPLY_TOKENS = 32 };

struct profile_run_state {
    const struct profile *profile;
    int32_t *tokens, *pages, *window_pages;
    struct sampler *sampler;
    struct cpu_profiler profiler;
    double seconds, sampling;
};

/* Computes the tokens up to `end`, and samples the next. */
static bool compute(struct profile_run_state *run, int first, int end, bool decoding, struct error *error) {
    const struct profile *p = run->profile;
    double start = clock_seconds() - run->profiler.counting_seconds;
    for (int count; first < end; first += count) {
        count = (int)min64(p->plan->capacity.chunk, end - first);
        struct batch_sequence sequence = {run->tokens + first,
                                          count,
                                          first,
                                          run->pages,
                                          run->window_pages,
                                          .outputs = first + count == end,
                                          .may_defer = decoding,
                                          .save_count = 1,
                                          .saves = &(struct state_save){first + count, 0}};
        if (first + count < end)
            model_expect(p->model, run->tokens + first + count, first + count, end - first - count, 0);
        if (!model_forward(p->model, &sequence, 1, error)) return false;
    }
    float *logits = model_logits(p->model, 0, error);
    if (!logits) return false;
    double computed = clock_seconds();
    struct sampled_token token;
    if (sampler_choose(run->sampler, &(struct sampling){.temperature = 1}, &(struct token_history){run->tokens, 0, end},
                       logits, &token))
        return fail(error, "the model's logits are not finite; check its files");
    run->sampling += clock_seconds() - computed;
    run->seconds += clock_seconds() - run->profiler.counting_seconds - start;
    return true;
}

static void restart(struct profile_run_state *run) {
    run->profiler = (struct cpu_profiler){.limits = run->profiler.limits};
    run->seconds = run->sampling = 0;
}

static double serial_seconds(const struct reading *r) {
    return r->seconds - r->pool.working - r->pool.waiting;
}

static void print_row(const char *name, const struct reading *r, double whole, int passes, FILE *out) {
    fprintf(out, "  %-22s %9.3f %5.1f%% %8.0f", name, r->seconds / passes * 1e3, 100 * r->seconds / whole,
            serial_seconds(r) / passes * 1e6);
    if (r->bytes > 0)
        fprintf(out, " %7.1f %7.0f %8.0f%%", r->bytes / r->seconds / 1e9, 2 * r->multiplies / r->seconds / 1e9,
                100 * r->min_seconds / r->seconds);
    fputc('\n', out);
}

/* Times are for each of `passes`. */
static void print_table(const struct profile_run_state *run, int passes, FILE *out) {
#define PROFILE_PART_NAME(id, name) name,
    static const char *const names[] = {PROFILE_PARTS(PROFILE_PART_NAME)};
    struct reading all = {0};
    fprintf(out, "  %-22s %9s %6s %8s %7s %7s %9s\n", "", "ms", "share", "alone us", "GB/s", "GOP/s", "of limit");
    for (int part = 0; part < PART_COUNT; part++) {
        const struct reading *r = &run->profiler.parts[part];
        if (r->seconds > 0) print_row(names[part], r, run->seconds, passes, out);
        all = (struct reading){
            all.seconds + r->seconds,
            all.bytes + r->bytes,
            all.multiplies + r->multiplies,
            all.min_seconds + r->min_seconds,
            {all.pool.jobs + r->pool.jobs, all.pool.working + r->pool.working, all.pool.waiting + r->pool.waiting}};
    }
    bool has_gpus = run->profile->plan->devices > 1;
    double rest = run->seconds - all.seconds - run->sampling;
    print_row("sampler", &(struct reading){.seconds = run->sampling}, run->seconds, passes, out);
    print_row(has_gpus ? "GPUs, and the rest" : "the rest", &(struct reading){.seconds = rest}, run->seconds, passes,
              out);
    all.seconds = run->seconds;
    double serial = serial_seconds(&all) - (has_gpus ? rest : 0);
    double in_layers = serial - run->sampling - serial_seconds(&run->profiler.parts[PART_EMBEDDING]) -
                       serial_seconds(&run->profiler.parts[PART_HEAD]);
    print_row("all", &all, run->seconds, passes, out);
    fprintf(out, "  %lld barriers, at which a worker waits %.1f%% of the time. %.1f%% is serial",
            (long long)all.pool.jobs / passes, 100 * all.pool.waiting / run->seconds, 100 * serial / run->seconds);
    fprintf(out, ", and %.1f us of each layer.\n", in_layers / passes / run->profile->description->layers * 1e6);
}

/* A first chunk takes the page faults. The reply's tokens are random too, so that every run does the same work. */
static bool measure(struct profile_run_state *run, int prompt, int reply, FILE *out, struct error *error) {
    const struct profile *p = run->profile;
    const struct cpu_limits *limits = &run->profiler.limits;
    run->profiler.limits = cpu_measure_limits(model_host(p->model));
    fprintf(out, "%s, with the %s kernels on %d thread%s\n", p->description->name, p->kernels->name, p->threads,
            p->threads == 1 ? "" : "s");
    fprintf(out, "Limits: %.1f GB/s; %.0f GOP/s with quantised weights, and %.0f with floats\n", limits->read / 1e9,
            2 * limits->matmul[INPUT_WIDE] / 1e9, 2 * limits->matmul[INPUT_F32] / 1e9);
    cpu_profiler_start(model_host(p->model), &run->profiler);
    if (!compute(run, 0, (int)min64(prompt, p->plan->capacity.chunk), false, error)) return false;
    restart(run);
    if (!compute(run, 0, prompt, false, error)) return false;
    fprintf(out, "\nPrefill of %d tokens: %.1f a second\n", prompt, prompt / run->seconds);
    print_table(run, 1, out);
    restart(run);
    for (int position = prompt; position < prompt + reply; position++)
        if (!compute(run, position, position + 1, true, error)) return false;
    fprintf(out, "\nDecode, for each of the next %d: %.1f a second\n", reply, reply / run->seconds);
    print_table(run, reply, out);
    return true;
}

bool profile_print(const struct profile *profile, FILE *out, struct error *error) {
    const struct capacity *capacity = &profile->plan->capacity;
    int prompt = profile->prompt_tokens, reply = (int)min64(REPLY_TOKENS, capacity->context - prompt);
    if (reply < 1)
        return fail(error,
                    "--profile-tokens is %d, and the context length is %d with the reply; lower it, or raise --ctx",
                    prompt, capacity->context);
    int64_t total = prompt + reply, pages = ceil_div(total, PAGE_TOKENS);
    struct profile_run_state run = {.profile = profile,
                                    .tokens = calloc(total + 2 * pages, sizeof(int32_t)),
                                    .sampler = sampler_create((int)profile->description->vocabulary, profile->kernels)};
    bool ok = (run.tokens && run.sampler) || fail_memory(error);
    if (ok) {
        run.pages = run.tokens + total, run.window_pages = run.pages + pages;
        unsigned seed = 1;
        for (int64_t i = 0; i < total; i++) run.tokens[i] = (int32_t)(rand_r(&seed) % profile->description->vocabulary);
        for (int i = 0; i < pages; i++) {
            run.pages[i] = i;
            run.window_pages[i] = capacity->window ? (int32_t)(i % capacity_window_pages(capacity)) : 0;
        }
        ok = measure(&run, prompt, reply, out, error);
    }
    free(run.tokens);
    sampler_destroy(run.sampler);
    return ok;
}
