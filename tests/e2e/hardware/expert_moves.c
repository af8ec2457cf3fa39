/* For test_expert_moves.py: runs a model token by token, and moves experts between RAM and the GPUs before each step
 * but the first. The last tokens go in one pass.
 *
 * Usage: expert_moves TOKENS LOGITS [kmoed's options]. TOKENS holds int32s, and LOGITS gets a row of floats for each.
 * It prints what it counted as JSON. */
#include <stdlib.h>

#include "daemon/instance.h"
#include "daemon/model/state.h"
#include "daemon/placement/roles.h"
#include "tests/e2e/hardware/require.h"

enum { MAX_TOKENS = PAGE_TOKENS, LAST_PASS_TOKENS = 12 };

static struct instance instance;
static atomic_int captures, replays; /* by the GPUs' threads */
static int cached, evicted;

/* Each GPU's pool could hold every expert, in slots of one size. */
static int64_t slot_bytes, slot_count;

static void count_capture(struct backend *backend, int graph) {
    captures++;
    gpu_module()->start_recording(backend, graph);
}

static struct message count_replay(struct backend *backend, int graph, const struct step *step, int part) {
    replays++;
    return gpu_module()->replay(backend, graph, step, part);
}

/* As instance_load, with a pool added to the plan, and a store that stays writable. */
static void load(void) {
    const struct description *d = &instance.description;
    struct placement_request request;
    require(instance_choose_kernels(&instance, &error) && instance_describe(&instance, NULL, &error) &&
                instance_find_gpus(&instance, &request, &error) &&
                (instance.planned = placement_decide(&request, &instance.plan, &instance.workers, &error)),
            "planning");
    slot_count = expert_slots(d);
    for (int layer = 0; layer < d->layers; layer++)
        slot_bytes = max64(slot_bytes, expert_gpu_bytes(d, layer, EXPERT_WEIGHTS));
    for (int gpu = 1; gpu < instance.plan.devices; gpu++) instance.plan.device[gpu].pool = slot_count * slot_bytes;
    require((instance.store = store_create(&instance.plan, 0, &error)) &&
                expert_table_init(&instance.experts, d, &instance.plan, instance.store->base, &error),
            "making the store");
    for (int layer = 0; layer < d->layers; layer++)
        if (expert_layer_uses(&instance.experts, layer, DEVICE_HOST))
            instance.experts.devices[layer] = (1U << instance.plan.devices) - 1;
    instance.model = model_create(&(struct model_setup){.description = d,
                                                        .plan = &instance.plan,
                                                        .workers = &instance.workers,
                                                        .kernels = instance.kernels,
                                                        .host_weights = instance.store->base,
                                                        .experts = &instance.experts,
                                                        .graphs = true},
                                  &error);
    require(instance.model && instance_fill_store(&instance, &error) && model_prepare(instance.model, &error),
            "loading");
    static struct gpu_module counting;
    counting = *gpu_module();
    counting.start_recording = count_capture;
    counting.replay = count_replay;
    instance.model->gpu = &counting;
}

/* While an expert is on a GPU, its copy in RAM is wrong, so that right logits can come only from the GPU. */
static void invert_ram_copy(int layer, int expert) {
    const struct weight *down = instance.description.layer[layer].of[W_EXPERT_DOWN];
    for (int shard = 0; shard < instance.plan.shards; shard++) {
        const struct piece *piece = plan_pieces(&instance.plan, down, expert) + shard;
        uint8_t *bytes = (uint8_t *)instance.store->base + piece->offset;
        for (int64_t i = 0; i < matrix_bytes(down->type, piece->rows, piece->cols); i++) bytes[i] ^= 0xFF;
    }
}

/* The slots are dealt anew in each step. */
static void cache(int layer, int expert, int64_t turn) {
    int gpu = 1 + (int)(lrand48() % (instance.plan.devices - 1));
    int64_t slot = (expert_slot(&instance.description, layer, expert) + turn) % slot_count;
    expert_table_add_gpu_copy(&instance.experts, expert_slot(&instance.description, layer, expert), gpu,
                              pool_offset(&instance.plan.device[gpu]) + slot * slot_bytes, true);
    cached++;
}

static void invert_cached_experts(void) {
    for (int layer = 0; layer < instance.description.layers; layer++)
        for (int e = 0; e < layer_experts(&instance.description, layer); e++) {
            const struct expert_copies *copies = expert_lookup(&instance.experts, layer, e);
            if (expert_is_in_store(copies) && copies->gpu != DEVICE_HOST) invert_ram_copy(layer, e);
        }
}

/* Afterwards, about so many halves of the experts that are in RAM are on a GPU too. */
static void move_experts(int halves) {
    int64_t turn = lrand48();
    invert_cached_experts();
    evicted = cached;
    for (int gpu = 1; gpu < instance.plan.devices; gpu++) experts_drop_before(instance.model, gpu, INT64_MAX);
    for (int layer = 0; layer < instance.description.layers; layer++)
        for (int e = 0; e < layer_experts(&instance.description, layer); e++)
            if (lrand48() % 2 < halves && expert_is_in_store(expert_lookup(&instance.experts, layer, e)))
                cache(layer, e, turn);
    experts_sync(instance.model);
    invert_cached_experts();
}

static void run_pass(const int32_t *tokens, int first, int count, FILE *out) {
    struct batch_sequence sequence = {.tokens = tokens + first,
                                      .count = count,
                                      .position = first,
                                      .pages = &(int32_t){0},
                                      .window_pages = &(int32_t){0},
                                      .outputs = count,
                                      .save_count = 1,
                                      .saves = &(struct state_save){first + count, 0}};
    require(model_forward(instance.model, &sequence, 1, &error), "a pass");
    for (int i = 0; i < count; i++) {
        const float *logits = model_logits(instance.model, i, &error);
        require(logits && fwrite(logits, instance.description.vocabulary * sizeof *logits, 1, out), "the logits");
    }
}

int main(int argc, char **argv) {
    static const int halves[] = {0, 2, 1, 0, 1, 1};
    static struct daemon_options options;
    int32_t tokens[MAX_TOKENS];
    require(argc > 3 && daemon_options_read(&options, argc - 3, argv + 3, &error), "the arguments");
    FILE *in = fopen(argv[1], "rb"), *out = fopen(argv[2], "wb");
    require(in && out, "opening the files");
    int steps = (int)fread(tokens, sizeof *tokens, MAX_TOKENS, in) - LAST_PASS_TOKENS;
    require(steps > 0 && !fclose(in), "the tokens");
    instance_init(&instance, &options);
    load();
    for (int step = 0; step < steps; step++) {
        move_experts(halves[step % (sizeof halves / sizeof *halves)]);
        run_pass(tokens, step, 1, out);
    }
    move_experts(1);
    run_pass(tokens, steps, LAST_PASS_TOKENS, out);
    printf("{\"steps\": %d, \"captures\": %d, \"replays\": %d, \"cached\": %d, \"evicted\": %d}\n", steps, captures,
           replays, cached, evicted);
    instance_close(&instance);
    daemon_options_free(&options);
    return fclose(out) ? EXIT_FAILURE : EXIT_SUCCESS;
}
