/* Runs kmoed's planner, engine and model on emulated GPUs under the clock, and prints modelled times as JSON.
 *
 * Usage: clocked TURNS [kmoed's options]. TURNS are those of one conversation, with commas between them, and each is a
 * span of the report. "1000+50" adds 1,000 tokens of prompt and generates 50. With "1000+50/8+20", another conversation
 * has begun a reply of 20 tokens to a prompt of 8, of which `tokens_beside` come during the prompt. "1000+50@0.2" is
 * cancelled 0.2 s after it first reports progress, must not end sooner, and ends the conversation. With "4x8+20", four
 * branches of the conversation each add 8 tokens and generate 20; the span is the time in which all of them reply, and
 * the conversation goes on without them. tests/emulator/README.md has the settings. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <xxhash.h>

#include "daemon/backend/cuda/cuda.h"
#include "daemon/backend/module.h"
#include "daemon/instance.h"
#include "daemon/placement/roles.h"
#include "tests/emulator/clock/clock.h"
#include "tests/emulator/clock/routing.h"

struct chat_turns {
    int32_t *tokens; /* [context] */
    int count;
    bool replying;
    double cancel_after, first_report; /* INFINITY for none */
    uint64_t digest;                   /* of its replies' tokens and log-probabilities */
    double first_token, last_token, longest_gap;
    int tokens_beside; /* of its reply, while the other conversation's prompt was read */
};

static struct error error;
static struct instance instance;

extern const struct gpu_module kmoe_cuda_module;

/* [layers][experts]: how often each was copied to a GPU's expert cache in the span, and not for a pass. */
static int *uploads;

static void count_upload(struct backend *backend, int layer, int expert, int64_t offset) {
    if (uploads) uploads[layer * instance.description.routing.experts + expert]++;
    cuda_expert_slots.upload(backend, layer, expert, offset);
}

/* The CUDA module is linked in, and no other is asked for. */
WRAPPED(const void *, module_load)(const struct module *module, struct error *cause) {
    static struct gpu_module counting;
    static struct gpu_expert_slots slots;
    (void)module, (void)cause;
    counting = kmoe_cuda_module;
    slots = cuda_expert_slots;
    slots.upload = count_upload;
    counting.slots = &slots;
    return &counting;
}

static void require(bool ok, const char *step) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", step, error.message);
    exit(EXIT_FAILURE);
}

static void take_report(struct job *job, const struct report *report) {
    struct chat_turns *own = job->owner;
    for (const struct sampled_token *token = report->tokens; token < report->tokens + report->token_count; token++) {
        own->tokens[own->count++] = token->id;
        own->digest = XXH64(&token->logprob, sizeof token->logprob, own->digest + token->id);
        if (own->last_token > 0) own->longest_gap = fmax(own->longest_gap, clock_now() - own->last_token);
        if (own->last_token == 0) own->first_token = clock_now();
        own->last_token = clock_now();
    }
    own->first_report = fmin(own->first_report, clock_now());
    if (clock_now() >= own->first_report + own->cancel_after) job->cancelled = true;
    if (report->ending == ENDING_NONE) return;
    require(report->ending == (own->cancel_after < INFINITY ? ENDING_CANCELLED : ENDING_LENGTH) ||
                fail(&error, "it has ending %d", report->ending),
            "a reply");
    own->replying = false;
    if (report->ending == ENDING_CANCELLED) own->count = 0;
    job_destroy(job);
}

static void submit_turn(struct chat_turns *own, const char *text) {
    char *end;
    long prompt = strtol(text, &end, 10), reply = *end == '+' ? strtol(end + 1, &end, 10) : 0;
    require((prompt > 0 && reply > 0 && own->count + prompt + reply <= instance.plan.capacity.context) ||
                fail(&error, "\"%s\" is not PROMPT+REPLY within the context", text),
            "the turns");
    while (prompt--) own->tokens[own->count++] = (int32_t)(lrand48() % instance.description.vocabulary);
    struct job *job = job_create(JOB_GENERATE, own->tokens, own->count, own->count + (int)reply, 0, 0);
    require(job || fail_memory(&error), "a request");
    job->sampling.top_p = job->sampling.repetition_penalty = 1;
    job->sampling.logprobs = !clock_is_dry();
    job->report = take_report;
    job->owner = own;
    job->client = (uintptr_t)own;
    own->replying = true;
    own->first_report = INFINITY;
    own->cancel_after = *end == '@' ? strtod(end + 1, NULL) : INFINITY;
    own->last_token = own->longest_gap = 0;
    engine_submit(instance.status.engine, job);
}

static void step_engine(void) {
    require(engine_wait(instance.status.engine) && engine_step(instance.status.engine, &error), "a pass");
}

static int times_expert_copied(int layer, int expert) {
    int max = 0;
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        const struct weight *weight = instance.description.layer[layer].of[expert_role(m)];
        const struct piece *piece = plan_pieces(&instance.plan, weight, expert), *end = piece + instance.plan.shards;
        for (; piece < end && piece->device == DEVICE_HOST; piece++)
            max = (int)max64(max, clock_times_copied((char *)instance.store->base + piece->offset,
                                                     matrix_bytes(weight->type, piece->rows, piece->cols)));
    }
    return max;
}

static uint64_t digest_of_counts(void) {
    int64_t slots = expert_slots(&instance.description);
    uint64_t *counts = calloc(slots + 1, sizeof *counts);
    require((counts || fail_memory(&error)) && engine_refresh_counts(instance.status.engine, &error), "the counts");
    engine_expert_counts(instance.status.engine, counts);
    uint64_t digest = XXH64(counts, slots * sizeof *counts, 0);
    free(counts);
    return digest;
}

/* Since the last span. */
static void print_expert_cache(void) {
    struct expert_statistics *s = &instance.experts.statistics;
    printf("\"cached\": %lld, \"hits\": %llu, \"misses\": %llu, \"fetched\": %llu, \"kept\": %llu, ",
           (long long)s->cached, (unsigned long long)atomic_exchange(&s->hits, 0),
           (unsigned long long)atomic_exchange(&s->misses, 0), (unsigned long long)atomic_exchange(&s->fetched, 0),
           (unsigned long long)atomic_exchange(&s->kept, 0));
}

static void begin_span(void) {
    clock_begin_span();
    memset(uploads, 0, expert_slots(&instance.description) * sizeof *uploads);
}

static void print_span(const struct chat_turns *own, const struct chat_turns *other, int branch_tokens) {
    const struct clock_span ended = *clock_span(), *span = &ended;
    int copied = 0, uploaded = 0, max = 0;
    for (int layer = 0; layer < description_all_layers(&instance.description); layer++)
        for (int e = 0; e < layer_experts(&instance.description, layer); e++) {
            int cached = uploads[layer * instance.description.routing.experts + e];
            int times = times_expert_copied(layer, e) - cached;
            copied += times > 0, uploaded += cached, max = (int)max64(max, times);
        }
    printf(
        "{\"seconds\": %.9f, \"cpu\": %.9f, \"experts_copied\": %d, \"cache_uploads\": %d, "
        "\"most_copies_of_an_expert\": %d, \"longest_gap\": %.9f, \"digest\": \"%016llx\", \"counts\": \"%016llx\", ",
        span->seconds, span->cpu, copied, uploaded, max, fmax(own->longest_gap, other->longest_gap),
        (unsigned long long)(own->digest ^ other->digest), (unsigned long long)digest_of_counts());
    printf("\"first_token\": %.9f, ", own->first_token - (clock_now() - span->seconds));
    printf("\"tokens_beside\": %d, ", other->tokens_beside);
    print_expert_cache();
    printf("\"gpus\": [");
    for (const struct clock_gpu *gpu = span->gpu; gpu < span->gpu + instance.plan.devices - 1; gpu++)
        printf("%s{\"kernels\": %.9f, \"to_gpu\": %.9f, \"to_host\": %.9f, \"to_gpu_bytes\": %.0f, "
               "\"to_host_bytes\": %.0f}",
               gpu == span->gpu ? "" : ", ", gpu->kernels, gpu->to_gpu, gpu->to_host, gpu->to_gpu_bytes,
               gpu->to_host_bytes);
    printf("], \"branch_tokens\": %d}", branch_tokens);
}

static bool all_reply(const struct chat_turns *branches, long count, bool begun) {
    for (const struct chat_turns *own = branches; own < branches + count; own++)
        if (begun ? !own->replying : own->last_token == 0) return false;
    return true;
}

static int all_tokens(const struct chat_turns *branches, long count) {
    int tokens = 0;
    for (long i = 0; i < count; i++) tokens += branches[i].count;
    return tokens;
}

/* The first passes with all branches choose their graphs and groups, and are left out. */
static void run_branches(const struct chat_turns *trunk, long count, const char *turn) {
    enum { MAX_BRANCHES = 64, FIRST_PASSES = 2 };
    int64_t context = instance.plan.capacity.context;
    struct chat_turns branches[MAX_BRANCHES] = {0}, all = {0};
    require((count > 0 && count <= MAX_BRANCHES) || fail(&error, "%ld are too many or too few", count), "the branches");
    int32_t *tokens = malloc(count * context * sizeof *tokens);
    require(tokens || fail_memory(&error), "the branches");
    for (long i = 0; i < count; i++) {
        branches[i].tokens = memcpy(tokens + i * context, trunk->tokens, trunk->count * sizeof *tokens);
        branches[i].count = trunk->count;
        submit_turn(&branches[i], turn);
    }
    while (!all_reply(branches, count, false)) step_engine();
    for (int pass = 0; pass < FIRST_PASSES && all_reply(branches, count, true); pass++) step_engine();
    begin_span();
    int before = all_tokens(branches, count);
    while (all_reply(branches, count, true)) step_engine();
    for (long i = 0; i < count; i++) all.digest ^= branches[i].digest;
    print_span(&all, &(struct chat_turns){0}, all_tokens(branches, count) - before);
    for (long i = 0; i < count; i++)
        while (branches[i].replying) step_engine();
    free(tokens);
}

static void run_turns(const char *turns) {
    int32_t *tokens = calloc(2L * instance.plan.capacity.context, sizeof *tokens);
    int64_t slots = expert_slots(&instance.description);
    uploads = calloc(slots + 1, sizeof *uploads);
    require((tokens && uploads) || fail_memory(&error), "the tokens");
    struct chat_turns own = {.tokens = tokens}, other = {.tokens = tokens + instance.plan.capacity.context};
    for (const char *turn = turns; turn; turn = strchr(turn, ',') ? strchr(turn, ',') + 1 : NULL) {
        printf("%s\n ", turn == turns ? "" : ",");
        char *after_count;
        long branches = strtol(turn, &after_count, 10);
        if (*after_count == 'x') {
            run_branches(&own, branches, after_count + 1);
            continue;
        }
        const char *beside = turn + strcspn(turn, ",/");
        other.longest_gap = 0;
        if (*beside == '/') submit_turn(&other, beside + 1);
        while (other.replying && other.last_token == 0) step_engine();
        begin_span();
        submit_turn(&own, turn);
        int before = other.count;
        while (own.replying && own.last_token == 0) step_engine();
        other.tokens_beside = other.count - before;
        while (own.replying || other.replying) step_engine();
        print_span(&own, &other, 0);
    }
    free(tokens);
    free(uploads);
}

static void print_rates(void) {
    const struct rates *rates = &instance.plan.rates;
    printf("{\"ram\": %g, \"cpu_bytes\": %g, \"cpu_operations\": %g, \"gpus\": [", rates->ram,
           rates->cpu[TYPE_Q4_K].bytes, rates->cpu[TYPE_Q4_K].operations);
    for (int gpu = 1; gpu < instance.plan.devices; gpu++)
        printf("%s{\"link\": %g, \"memory\": %g, \"gemm\": %g}", gpu > 1 ? ", " : "", rates->gpu[gpu].link,
               rates->gpu[gpu].memory, rates->gpu[gpu].gemm);
    printf("]}");
}

int main(int argc, char **argv) {
    static struct daemon_options options;
    clock_start();
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* a dry run touches few pages, far apart */
    require(argc > 2 || fail(&error, "give TURNS and kmoed's options"), "the arguments");
    require(daemon_options_read(&options, argc - 2, argv + 2, &error) &&
                (!options.placement.offload_disk || fail(&error, "the clock has no disk; leave out --offload-disk")),
            "the arguments");
    options.placement.threads = 1;                                  /* which stands for all of the modelled CPU */
    if (clock_is_dry()) options.placement.ngram_table = NGRAM_DISK; /* in RAM it would really be read */
    instance_init(&instance, &options);
    instance.inheritance.descriptor = -1;
    require(instance_choose_kernels(&instance, &error) && instance_describe(&instance, NULL, &error), "the model");
    made_up_routing_start(&instance.description.routing, description_all_layers(&instance.description));
    require(instance_load(&instance, &error) && instance_make_engine(&instance, &error), "loading");
    pinning_finish(instance.pinning);

    printf("{\"figures\": \"modelled, not measured\", \"host\": \"%s\", \"rates\": ", clock_host()->name);
    print_rates();
    printf(", \"spans\": [");
    run_turns(argv[1]);
    printf("\n], \"lru_hits\": %.4f, \"unpriced_kernels\": \"%s\"}\n", made_up_routing_lru_hits(),
           clock_unpriced_kernels());
    instance_close(&instance);
    daemon_options_free(&options);
    return EXIT_SUCCESS;
}
