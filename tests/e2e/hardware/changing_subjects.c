/* For test_expert_cache.py: decodes a reply while the expert cache is told of a new subject before every pass, so that
 * experts keep moving. Any long pass runs between the reply's steps, and later a prompt shares a pass with it.
 *
 * Usage: changing_subjects TOKENS LOGITS [kmoed's options]. TOKENS holds int32s, more than a chunk and at most two
 * pages. All three sequences start with them. LOGITS gets records of a position, as a float, and its logits. It prints
 * what it counted as JSON. */
#include <stdlib.h>
#include <string.h>

#include "daemon/instance.h"
#include "daemon/model/state.h"
#include "daemon/model/vram_cache.h"
#include "daemon/placement/roles.h"
#include "tests/e2e/hardware/require.h"

enum { PAGES = 2, PHASE_STEPS = 4, SUBJECT_TOKENS = 512 };

static struct instance instance;
static int32_t tokens[PAGES * PAGE_TOKENS];
static FILE *out;
static int steps, steps_with_moves;

/* In each layer, a random quarter of the experts has had all of many tokens. */
static void change_subject(void) {
    struct pass pass = {.model = instance.model, .rows = SUBJECT_TOKENS};
    int experts = instance.description.routing.experts;
    float *pairs = malloc(experts * sizeof *pairs);
    require((pairs || fail_memory(&error)) && (instance.model->vram_cache || fail(&error, "it has none")), "the cache");
    for (int layer = 0; layer < instance.description.layers; layer++) {
        for (int e = 0; e < experts; e++) pairs[e] = lrand48() % 4 ? 0 : SUBJECT_TOKENS;
        for (int turn = 0; turn < 4; turn++) vram_cache_note_pairs(&pass, layer, pairs);
    }
    free(pairs);
}

static struct batch_sequence sequence_of(int number, int position, int count) {
    static const int32_t pages[][PAGES] = {{0, 1}, {2, 3}};
    return (struct batch_sequence){.tokens = tokens + position,
                                   .count = count,
                                   .position = position,
                                   .pages = pages[number],
                                   .window_pages = pages[number],
                                   .outputs = count};
}

static void write_logits(const struct batch_sequence *sequence, int first_output) {
    for (int i = 0; i < sequence->count; i++) {
        const float *logits = model_logits(instance.model, first_output + i, &error);
        require(logits && fwrite(&(float){(float)(sequence->position + i)}, sizeof(float), 1, out) &&
                    fwrite(logits, instance.description.vocabulary * sizeof *logits, 1, out),
                "the logits");
    }
}

/* Since the last call: whether an expert has come to a slot, or has set out for one. */
static bool experts_have_moved(void) {
    static struct expert_copies before[1024];
    static uint64_t uploads;
    bool moved = instance.experts.statistics.uploads > uploads;
    uploads = instance.experts.statistics.uploads;
    require(expert_slots(&instance.description) <= 1024 || fail(&error, "it has too many experts"), "the model");
    for (int64_t i = 0; i < expert_slots(&instance.description); i++) {
        const struct expert_copies *now = &instance.experts.copies[i];
        moved |= now->gpu != DEVICE_HOST && (now->gpu != before[i].gpu || now->gpu_offset != before[i].gpu_offset);
        before[i] = *now;
    }
    return moved;
}

/* `rows` tokens of the reply, beside so many of a prompt. The last pass's uploads have time to end first. */
static void decode(int rows, int prompt_tokens) {
    static int position;
    struct batch_sequence batch[] = {sequence_of(0, position, rows), sequence_of(1, 0, prompt_tokens)};
    for (struct backend **gpu = instance.model->gpu_backends; *gpu; gpu++)
        instance.model->gpu->slots->await_uploads(*gpu);
    change_subject();
    require(model_forward(instance.model, batch, 1 + (prompt_tokens > 0), &error), "a pass");
    write_logits(&batch[0], 0);
    write_logits(&batch[1], rows);
    position += rows;
    steps++;
    steps_with_moves += experts_have_moved();
}

static bool never(void *context, int layer) {
    (void)context, (void)layer;
    return false;
}

static void run_long_pass(int count) {
    struct batch_sequence whole = sequence_of(1, 0, count);
    struct long_pass_size size;
    require(model_begin_long_pass(instance.model, &whole, &size, &error), "a long pass");
    for (int done = 0; done < size.layers;) {
        change_subject();
        require(model_run_long_pass(instance.model, never, NULL, &done, &error), "a long pass's layer");
        decode(1, 0);
    }
    for (int chunk = 0; chunk < size.chunks; chunk++) {
        struct batch_sequence part = long_pass_chunk(&instance.plan.capacity, &whole, chunk, NULL);
        require(model_finish_chunk(instance.model, chunk, &error), "a long pass's chunk");
        write_logits(&part, 0);
    }
    model_end_long_pass(instance.model);
    for (int page = 0; page < PAGES; page++) model_release_page(instance.model, whole.pages[page], false);
}

static void decode_phase(void) {
    for (int step = 0; step < PHASE_STEPS; step++) decode(step + 1 == PHASE_STEPS ? 3 : 1, 0);
}

int main(int argc, char **argv) {
    static struct daemon_options options;
    require(argc > 3 && daemon_options_read(&options, argc - 3, argv + 3, &error), "the arguments");
    FILE *in = fopen(argv[1], "rb");
    require(in && (out = fopen(argv[2], "wb")), "opening the files");
    int count = (int)fread(tokens, sizeof *tokens, sizeof tokens / sizeof *tokens, in);
    require(!fclose(in), "the tokens");
    instance_init(&instance, &options);
    instance.inheritance.descriptor = -1;
    require(instance_choose_kernels(&instance, &error) && instance_describe(&instance, NULL, &error) &&
                instance_load(&instance, &error),
            "loading");
    pinning_finish(instance.pinning);
    decode_phase();
    if (instance.plan.capacity.long_pass >= count) run_long_pass(count);
    decode_phase();
    for (int step = 0; step < 2; step++) decode(2, 3); /* two groups, if --batch-overlap is on */
    decode(1, PAGE_TOKENS);
    decode_phase();
    const struct expert_statistics *s = &instance.experts.statistics;
    printf("{\"steps\": %d, \"steps_with_moves\": %d, \"hits\": %d, \"misses\": %d, \"fetched\": %d, \"kept\": %d}\n",
           steps, steps_with_moves, (int)s->hits, (int)s->misses, (int)s->fetched, (int)s->kept);
    instance_close(&instance);
    daemon_options_free(&options);
    return fclose(out) ? EXIT_FAILURE : EXIT_SUCCESS;
}
