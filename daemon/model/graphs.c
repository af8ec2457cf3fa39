/* The cache of CUDA graphs. A graph serves every step with its numbers of tokens, sequences and outputs.
 *
 * A capture costs several passes' launches, so a shape takes another's graph only when it has been used much more often
 * lately. Any other pass launches the same kernels one by one, and gets the same bits. */
#include "daemon/model/graphs.h"

#include <stdlib.h>
#include <string.h>

#include "proto/support/log.h"

enum { SHAPES = 4 * GPU_GRAPHS, NO_GRAPH = -1 };
/* Of all graphs together. At 20 kernels a layer and up to 4 KiB for each, they fit in the plan's overhead. */
enum { MAX_LAYERS = 2048 };
/* Counts of uses are halved after so many passes. */
enum { HALF_LIFE = 1024 };
/* A shape evicts the graph of one with `uses` once it has more than EVICTION_FACTOR * uses + EVICTION_MARGIN. */
enum { EVICTION_FACTOR = 2, EVICTION_MARGIN = 4 };

struct graph_shape {
    pass_program run; /* NULL in a free entry */
    int variant, tokens, sequences, outputs, layers;
    bool skips_drafter;
    int uses, graph;
    const void *staging[MAX_DEVICES]; /* of KV pages, which the kernels have as a parameter */
};

struct graph_cache {
    struct graph_shape shapes[SHAPES];
    bool taken[GPU_GRAPHS];
    int graphs, layers, passes;
    atomic_bool in_parts; /* a GPU's thread has had to wait between the parts of a graph */
    atomic_bool refused;  /* a GPU has had no memory for one */
};

/* The context of run_as_graph. */
struct graph_pass {
    const struct graph_program *program;
    int graph;
    bool records;
};

struct graph_cache *graph_cache_create(void) {
    struct graph_cache *cache = calloc(1, sizeof *cache);
    for (int i = 0; cache && i < SHAPES; i++) cache->shapes[i].graph = NO_GRAPH;
    return cache;
}

bool graph_fits_step(const struct model *model, const struct step *step) {
    return model->gpu && step->tokens <= GRAPH_TOKENS;
}

static struct graph_shape *least_used(struct graph_cache *cache, bool with_graph) {
    struct graph_shape *min = NULL;
    for (struct graph_shape *shape = cache->shapes; shape < cache->shapes + SHAPES; shape++)
        if ((shape->graph != NO_GRAPH) == with_graph && (!min || shape->uses < min->uses)) min = shape;
    return min;
}

/* A new shape replaces the least used one that has no graph. */
static struct graph_shape *find_shape(const struct model *model, const struct graph_program *program) {
    struct graph_cache *cache = model->graphs;
    const struct pass *pass = &model->pass;
    const struct step *step = pass->step;
    const void *staging[MAX_DEVICES] = {0};
    for (int gpu = 1; gpu < model->plan->devices && step->tokens > step->sequences; gpu++)
        if (model->plan->device[gpu].frame_bytes) staging[gpu] = model->gpu->kv->staging(model->backend[gpu]);
    for (struct graph_shape *shape = cache->shapes; shape < cache->shapes + SHAPES; shape++)
        if (shape->run == program->run && shape->variant == program->variant && shape->tokens == step->tokens &&
            shape->sequences == step->sequences && shape->outputs == step->outputs &&
            shape->skips_drafter == pass->skips_drafter && !memcmp(shape->staging, staging, sizeof staging))
            return shape;
    struct graph_shape *shape = least_used(cache, false);
    *shape = (struct graph_shape){program->run,  program->variant, step->tokens,        step->sequences,
                                  step->outputs, program->layers,  pass->skips_drafter, .graph = NO_GRAPH};
    memcpy(shape->staging, staging, sizeof staging);
    return shape;
}

static void count_use(struct graph_cache *cache, struct graph_shape *shape) {
    if (++cache->passes % HALF_LIFE == 0)
        for (int i = 0; i < SHAPES; i++) cache->shapes[i].uses /= 2;
    shape->uses++;
}

static void evict(struct model *model, struct graph_shape *shape) {
    struct graph_cache *cache = model->graphs;
    for (struct backend **gpu = model->gpu_backends; *gpu; gpu++) model->gpu->drop_graph(*gpu, shape->graph);
    cache->taken[shape->graph] = false;
    cache->graphs--;
    cache->layers -= shape->layers;
    shape->graph = NO_GRAPH;
}

/* A step with rows that are no outputs is often the end of a prompt, whose shape may not come again. */
static bool admit(struct model *model, struct graph_shape *shape) {
    struct graph_cache *cache = model->graphs;
    if (shape->outputs < shape->tokens && shape->uses < 2) return false;
    while (cache->graphs == GPU_GRAPHS || (cache->graphs && cache->layers + shape->layers > MAX_LAYERS)) {
        struct graph_shape *min = least_used(cache, true);
        if (shape->uses <= EVICTION_FACTOR * min->uses + EVICTION_MARGIN) return false;
        evict(model, min);
    }
    for (shape->graph = 0; cache->taken[shape->graph];) shape->graph++;
    cache->taken[shape->graph] = true;
    cache->graphs++;
    cache->layers += shape->layers;
    return true;
}

/* The GPUs replay their part of the pass, and the host runs its own beside them. */
static void run_as_graph(struct pass *pass, void *context) {
    const struct graph_pass *own = context;
    const struct model *model = pass->model;
    const struct step *step = pass->step;
    if (pass->self == DEVICE_HOST) return own->program->run(pass, own->program->context);
    if (own->records) {
        struct pass recorded = *pass;
        recorded.recording = true;
        model->gpu->start_recording(own_backend(pass), own->graph);
        own->program->run(&recorded, own->program->context);
        model->gpu->end_recording(own_backend(pass));
    }
    if (!model->gpu->has_graph(own_backend(pass), own->graph)) {
        if (!atomic_exchange(&model->graphs->refused, true))
            log_warning("GPU %d has no memory left for a CUDA graph, so decode may be slower; lower --vram",
                        pass->self - 1);
        return own->program->run(pass, own->program->context);
    }
    for (int part = 0; !atomic_load(&model->failed); part++) {
        if (part == 1) atomic_store(&model->graphs->in_parts, true);
        struct message awaited = model->gpu->replay(own_backend(pass), own->graph, step, part);
        if (!awaited.mailbox || !transfer_await(pass, awaited)) return;
    }
}

bool graph_run(struct model *model, const struct graph_program *program, struct error *error) {
    const struct step *step = model->pass.step;
    if (step->graph_sized && model->setup.graphs && pass_settle(model)) {
        struct graph_shape *shape = find_shape(model, program);
        count_use(model->graphs, shape);
        bool records = shape->graph == NO_GRAPH && admit(model, shape);
        if (shape->graph != NO_GRAPH)
            return pass_run(model, run_as_graph, &(struct graph_pass){program, shape->graph, records}, error);
    }
    return pass_run(model, program->run, program->context, error);
}

bool graph_threads_stay_busy(const struct model *model) {
    return !model->setup.graphs || atomic_load(&model->graphs->in_parts) || atomic_load(&model->graphs->refused);
}
