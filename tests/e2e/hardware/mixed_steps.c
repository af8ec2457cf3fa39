/* For support/mixed_steps.py: runs passes with given mixes of sequences, and counts the graphs.
 *
 * Usage: mixed_steps SCRIPT LOGITS [kmoed's options]. SCRIPT holds int32s. A pass is its number of sequences, and then
 * for each a `struct scripted` and its tokens. LOGITS gets each pass's rows, and then those of any drafter's pass. It
 * prints what it counted as JSON. */
#include <stdlib.h>

#include "daemon/instance.h"
#include "daemon/model/drafter.h"
#include "daemon/model/state.h"
#include "tests/e2e/hardware/require.h"

enum { PAGES = 2, SLOTS = 3 };

struct scripted {
    int32_t id, count;
    int32_t kept; /* the other tokens are drafts that will be rejected */
    int32_t outputs, draft_outputs;
};

struct scripted_sequence {
    int32_t tokens[PAGES * PAGE_TOKENS + 1], pages[PAGES];
    int position, turn; /* its state is in slot `turn` of its own */
    struct state_save saves[2];
};

static struct instance instance;
static struct scripted_sequence sequences[GRAPH_TOKENS];
static atomic_int captures, replays, drops;

static void note_capture(struct backend *backend, int graph) {
    captures++;
    gpu_module()->start_recording(backend, graph);
}

static struct message note_replay(struct backend *backend, int graph, const struct step *step, int part) {
    replays += !part;
    return gpu_module()->replay(backend, graph, step, part);
}

static void note_drop(struct backend *backend, int graph) {
    drops++;
    gpu_module()->drop_graph(backend, graph);
}

static struct batch_sequence read_sequence(FILE *script, struct scripted *s) {
    require(fread(s, sizeof *s, 1, script) == 1 && s->id < GRAPH_TOKENS, "a sequence");
    struct scripted_sequence *own = &sequences[s->id];
    int position = own->position, first_slot = SLOTS * s->id, saves = 0;
    require(position + s->count <= PAGES * PAGE_TOKENS && fread(own->tokens + position, 4L * s->count, 1, script) == 1,
            "its tokens");
    for (int page = 0; page < PAGES; page++) own->pages[page] = PAGES * s->id + page;
    int32_t state = first_slot + own->turn;
    if (s->kept < s->count) own->turn = (own->turn + 1) % SLOTS;
    own->saves[saves++] = (struct state_save){position + s->kept, first_slot + own->turn};
    if (s->kept < s->count) own->saves[saves++] = (struct state_save){position + s->count, state};
    own->position += s->kept;
    return (struct batch_sequence){.tokens = own->tokens + position,
                                   .count = s->count,
                                   .position = position,
                                   .pages = own->pages,
                                   .window_pages = own->pages,
                                   .outputs = s->outputs,
                                   .state = state,
                                   .save_count = saves,
                                   .saves = own->saves};
}

static void run_drafter(struct batch_sequence *batch, const struct scripted *scripted, int count, FILE *out) {
    struct drafter drafter = model_drafter(instance.model);
    if (drafter.kind == DRAFTER_NONE) return;
    bool blocks = drafter.kind == DRAFTER_BLOCK;
    int outputs = 0;
    for (int i = 0, row = 0; i < count; row += batch[i++].count) {
        batch[i].source = row;
        batch[i].save_count = 0;
        batch[i].outputs = blocks ? 0 : scripted[i].draft_outputs;
        outputs += scripted[i].draft_outputs;
    }
    require(model_draft(instance.model, batch, count, false, &error), "the drafter's pass");
    for (int i = 0; blocks && i < count; i++) {
        batch[i].position += scripted[i].kept;
        batch[i].count = 1;
        batch[i].outputs = scripted[i].draft_outputs;
    }
    require(!blocks || model_draft_block(instance.model, batch, count, &error), "the drafter's blocks");
    for (int i = 0; i < outputs; i++) {
        const float *logits = model_draft_logits(instance.model, i, 0, &(float){0}, &error);
        require(logits && fwrite(logits, drafter.vocabulary * sizeof *logits, 1, out), "the drafter's logits");
    }
}

static void run_scripted_pass(FILE *script, int count, FILE *out) {
    struct scripted scripted[GRAPH_TOKENS];
    struct batch_sequence batch[GRAPH_TOKENS];
    int outputs = 0;
    require(count > 0 && count <= GRAPH_TOKENS, "the number of sequences");
    for (int i = 0; i < count; i++) outputs += (batch[i] = read_sequence(script, &scripted[i])).outputs;
    require(model_forward(instance.model, batch, count, &error), "a pass");
    for (int i = 0; i < outputs; i++) {
        const float *logits = model_logits(instance.model, i, &error);
        require(logits && fwrite(logits, instance.description.vocabulary * sizeof *logits, 1, out), "the logits");
    }
    run_drafter(batch, scripted, count, out);
}

int main(int argc, char **argv) {
    static struct daemon_options options;
    static struct gpu_module noting;
    require(argc > 3 && daemon_options_read(&options, argc - 3, argv + 3, &error), "the arguments");
    FILE *script = fopen(argv[1], "rb"), *out = fopen(argv[2], "wb");
    require(script && out, "opening the files");
    instance_init(&instance, &options);
    instance.inheritance.descriptor = -1;
    require(instance_choose_kernels(&instance, &error) && instance_describe(&instance, NULL, &error) &&
                instance_load(&instance, &error),
            "loading");
    noting = *gpu_module();
    noting.start_recording = note_capture;
    noting.replay = note_replay;
    noting.drop_graph = note_drop;
    instance.model->gpu = &noting;
    for (int32_t count; fread(&count, sizeof count, 1, script) == 1;) run_scripted_pass(script, count, out);
    printf("{\"captures\": %d, \"replays\": %d, \"drops\": %d}\n", captures, replays, drops);
    instance_close(&instance);
    daemon_options_free(&options);
    return fclose(script) | fclose(out) ? EXIT_FAILURE : EXIT_SUCCESS;
}
