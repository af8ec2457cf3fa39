/* One model's life in the daemon: files, description, plan, store, ready, and then passes until it is stopped. */
#include "daemon/instance.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/preflight.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define SAVE_COUNTS_SECONDS 300.0

static bool choose_kernels(struct instance *instance, struct error *error) {
    instance->kernels = cpu_kernels_choose(instance->options->isa);
    if (instance->kernels) return true;
    char names[256] = "";
    const char *previous = "";
    const struct cpu_kernels *kernels;
    for (int i = 0; (kernels = cpu_kernels_at(i)); i++, previous = kernels->isa) {
        size_t used = strlen(names);
        if (strcmp(kernels->isa, previous) != 0)
            snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", kernels->isa);
    }
    return fail(error, "there are no \"%s\" kernels that this CPU can run; leave out --isa, or choose among %s",
                instance->options->isa, names);
}

static bool describe(struct instance *instance, struct vocabulary *vocabulary, struct error *error) {
    const struct daemon_options *options = instance->options;
    instance->checkpoint = preflight(options->model, options->rope_scaling, &instance->description, vocabulary, error);
    return instance->checkpoint && quant_mix_apply(options->quant, &instance->description, error) &&
           expert_counts_open(&instance->counts, &instance->description, options->hot_experts, options->expert_counts,
                              error);
}

static bool find_cards(struct instance *instance, struct placement_request *request, struct error *error) {
    const struct daemon_options *options = instance->options;
    int wanted = options->placement.gpus;
    *request = (struct placement_request){
        .description = &instance->description,
        .options = options->placement,
        .expert_counts = instance->counts.counts,
    };
    /* A plan for cards that the options describe in full opens no real one. */
    bool described = options->plan && options->placement.vram_count > (wanted == GPUS_ALL ? 1 : 0);
    if (wanted == 0 || described) return true;
    struct error reason;
    request->card_count = gpu_discover(instance->gpus, wanted == GPUS_ALL ? MAX_GPUS : wanted, &reason);
    for (int i = 0; i < request->card_count; i++)
        request->cards[i] = (struct card){instance->gpus[i].name, instance->gpus[i].free_bytes};
    if (request->card_count) return true;
    if (options->plan)
        log_info("no GPU is usable here: %s", reason.message);
    else if (wanted == GPUS_ALL)
        log_info("the CPU runs the model, as no GPU is usable: %s", reason.message);
    else
        return fail(error, "--gpus %d asks for cards, but none is usable: %s; with --gpus 0 the CPU runs the model",
                    wanted, reason.message);
    return true;
}

bool instance_print_plan(struct instance *instance, struct error *error) {
    struct placement_request request;
    return describe(instance, NULL, error) && find_cards(instance, &request, error) &&
           placement_print(&request, instance->options->json, stdout, error);
}

bool instance_listen(struct instance *instance, struct error *error) {
    const struct daemon_options *options = instance->options;
    if (!choose_kernels(instance, error)) return false;
    instance->facts.vocab_only = options->vocab_only;
    instance->server = server_start(options->listen, options->group_access, &instance->facts, error);
    return instance->server;
}

static void publish_model(struct instance *instance) {
    instance->facts.path = instance->checkpoint->path;
    instance->facts.vocabulary = &instance->vocabulary;
    if (!instance->options->vocab_only) instance->facts.description = &instance->description;
    server_publish(instance->server, &instance->facts);
}

static bool check_deferral(const struct instance *instance, struct error *error) {
    int deferred = instance->options->deferred_experts, chosen = instance->description.routing.top_k;
    if (deferred <= chosen) return true;
    return fail(error, "--deferred-experts is %d, and this model sends a token to %d routed experts; lower it",
                deferred, chosen);
}

static bool make_plan(struct instance *instance, struct error *error) {
    publish_model(instance);
    struct placement_request request;
    instance->planned =
        find_cards(instance, &request, error) && placement_decide(&request, &instance->plan, &instance->workers, error);
    if (!instance->planned) return false;
    struct facts *facts = &instance->facts;
    facts->plan = &instance->plan;
    facts->kernels = instance->kernels->name;
    facts->threads = instance->workers.count;
    facts->deferred_experts = instance->options->deferred_experts;
    facts->graphs = instance->plan.devices > 1 && !instance->options->no_graphs;
    for (int device = 0; device < instance->plan.devices; device++) {
        facts->experts[device] = plan_expert_count(&instance->plan, &instance->description, device);
        if (device != DEVICE_HOST) facts->gpu_names[device - 1] = instance->gpus[device - 1].name;
    }
    server_publish(instance->server, facts);
    log_info("CPU kernels: %s", facts->kernels);
    return true;
}

static bool make_model(struct instance *instance, struct error *error) {
    instance->store = store_create(&instance->plan, error);
    if (!instance->store) return false;
    struct model_setup setup = {
        .description = &instance->description,
        .plan = &instance->plan,
        .workers = &instance->workers,
        .kernels = instance->kernels,
        .host_weights = instance->store->base,
        .deferred_experts = instance->options->deferred_experts,
        .graphs = !instance->options->no_graphs,
    };
    instance->model = model_create(&setup, error);
    return instance->model;
}

static bool upload(void *context, int device, int64_t offset, const void *bytes, int64_t size, struct error *error) {
    const struct instance *instance = context;
    return model_upload(instance->model, device, offset, bytes, size, error);
}

static void show_progress(void *context, const struct load_progress *progress) {
    struct instance *instance = context;
    instance->facts.load = *progress;
    server_publish(instance->server, &instance->facts);
    service_loading(&instance->reporter, progress);
}

static bool load(struct instance *instance, struct error *error) {
    struct load request = {
        .checkpoint = instance->checkpoint,
        .description = &instance->description,
        .plan = &instance->plan,
        .workers = &instance->workers,
        .store = instance->store,
        .context = instance,
        .upload = upload,
        .progress = show_progress,
        .cancel = &instance->stopping,
    };
    bool ok = load_weights(&request, error);
    service_loading_over(&instance->reporter);
    if (!ok) return false;
    const struct load_progress *done = &instance->facts.load;
    log_info("loaded %s in %.1f s, at %s/s", size_format(done->bytes_total).text, done->seconds,
             size_format((int64_t)done->bytes_per_second).text);
    service_starting("preparing the devices");
    return model_prepare(instance->model, error) && store_protect(instance->store, error);
}

static void announce_ready(struct instance *instance, const char *name) {
    instance->facts.ready = true;
    server_publish(instance->server, &instance->facts);
    if (!instance->stopping) service_ready(name, server_endpoint(instance->server));
}

static void save_counts(struct instance *instance) {
    struct error error;
    if (!instance->counts.counts || !instance->counts.path) return;
    if (model_take_expert_counts(instance->model, instance->counts.counts, &error))
        expert_counts_save(&instance->counts);
    else
        log_debug("the latest expert counts are lost: %s", error.message);
}

static bool serve(struct instance *instance, struct error *error) {
    struct engine *engine = instance->facts.engine = engine_create(
        instance->model, &instance->plan.capacity, (int)instance->description.vocabulary, instance->kernels, error);
    if (!engine) return false;
    announce_ready(instance, instance->description.name);
    double saved = clock_seconds();
    while (engine_wait(engine)) {
        instance->stepping = true;
        bool ok = engine_step(engine, error);
        instance->stepping = false;
        if (!ok) return false;
        if (clock_seconds() - saved < SAVE_COUNTS_SECONDS) continue;
        save_counts(instance);
        saved = clock_seconds();
    }
    save_counts(instance);
    return true;
}

static bool serve_vocabulary(struct instance *instance, struct error *error) {
    const char *path = instance->options->model;
    instance->checkpoint = checkpoint_open(path, CHECKPOINT_VOCABULARY, error);
    if (!instance->checkpoint || !vocabulary_load(instance->checkpoint, &instance->vocabulary, error)) return false;
    publish_model(instance);
    if (!instance->vocabulary.tokenizer) return fail(error, "%s holds no tokenizer for --vocab-only to serve", path);
    announce_ready(instance, "the tokenizer alone");
    return true;
}

bool instance_run(struct instance *instance, struct error *error) {
    service_starting("reading the model's headers");
    bool ok;
    if (instance->options->vocab_only)
        ok = serve_vocabulary(instance, error);
    else
        ok = describe(instance, &instance->vocabulary, error) && check_deferral(instance, error) &&
             make_plan(instance, error) && make_model(instance, error) && load(instance, error) &&
             serve(instance, error);
    /* A step that was told to stop has not failed. */
    if (ok || instance->stopping) return true;
    server_shut_down(instance->server, error->message);
    service_failed(error->message);
    return false;
}

void instance_stop(struct instance *instance) {
    instance->stopping = true;
    service_stopping();
    server_shut_down(instance->server, NULL);
}

bool instance_is_stalled(struct instance *instance) {
    if (!instance->stepping) return false;
    uint64_t before = instance->layers_seen;
    instance->layers_seen = model_layers_begun(instance->model);
    return instance->layers_seen == before;
}

void instance_close(struct instance *instance) {
    if (instance->server) server_join(instance->server);
    engine_destroy(instance->facts.engine);
    server_destroy(instance->server);
    if (instance->model) model_destroy(instance->model);
    if (instance->store) store_destroy(instance->store);
    if (instance->planned) {
        plan_free(&instance->plan);
        workers_free(&instance->workers);
    }
    expert_counts_close(&instance->counts);
    vocabulary_free(&instance->vocabulary);
    description_free(&instance->description);
    if (instance->checkpoint) checkpoint_close(instance->checkpoint);
}
