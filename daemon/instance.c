/* One model's life in the daemon: files, description, plan, store, ready, and then passes until it is stopped. */
#include "daemon/instance.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/families.h"
#include "daemon/checkpoint/preflight.h"
#include "daemon/placement/roles.h"
#include "daemon/profile.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

void instance_init(struct instance *instance, const struct daemon_options *options) {
    *instance = (struct instance){
        .options = options,
        .cluster = {.launch = launch_discover(), .stopping = &instance->stopping, .on_waiting = service_starting},
        .kv_tiers = KV_TIERS_NONE,
    };
}

bool instance_join(struct instance *instance, struct error *error) {
    if (instance->cluster.launch.ranks > 1 && instance->options->vocab_only)
        return fail(error, "--vocab-only has no work for other hosts; run it without mpirun");
    return cluster_join(&instance->cluster, instance->options->link_seconds, error);
}

bool instance_choose_kernels(struct instance *instance, struct error *error) {
    instance->kernels = cpu_kernels_choose(instance->options->isa);
    if (cpu_kernels_withheld() && (!instance->options->isa || !instance->kernels))
        log_warning("%s", cpu_kernels_withheld());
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

bool instance_describe(struct instance *instance, struct vocabulary *vocabulary, struct error *error) {
    const struct daemon_options *options = instance->options;
    bool drafts = options->speculation == SPECULATION_AUTO || options->speculation == SPECULATION_MTP;
    struct description *description = &instance->description;
    if (options->draft_model && !drafts)
        log_warning("--draft-model is not used with %s",
                    options->deferred_experts ? "--deferred-experts" : "this --speculation");
    instance->checkpoint = drafts ? preflight_with_mtp(options->model, options->draft_model, options->rope_scaling,
                                                       description, vocabulary, error)
                                  : preflight(options->model, options->rope_scaling, description, vocabulary, error);
    if (instance->checkpoint && options->speculation == SPECULATION_MTP && !description_draft_method(description))
        return fail(error,
                    "--speculation mtp needs a multi-token prediction (MTP) layer, and %s has none; use auto, or name "
                    "a drafter with --draft-model",
                    options->model);
    if (description->draft_path)
        log_info("the %s is in %s", description->drafter ? "drafter" : "MTP layer", description->draft_path);
    return instance->checkpoint && quant_mix_apply(options->quant, &instance->description, error) &&
           expert_counts_open(&instance->counts, &instance->description, options->hot_experts, options->expert_counts,
                              error);
}

bool instance_print_plan(struct instance *instance, struct error *error) {
    struct placement_request request;
    return instance_describe(instance, NULL, error) && instance_find_gpus(instance, &request, error) &&
           instance_calibrate(instance, &request, error) &&
           cluster_take_offers(&instance->cluster, instance->checkpoint, &request, error) &&
           placement_print(&request, instance->options->json, stdout, error);
}

/* Returns false. */
static bool announce_failure(struct instance *instance, const struct error *error) {
    server_shut_down(instance->server, error->message);
    service_failed(error->message);
    return false;
}

static bool open_disk_tier(struct instance *instance, struct error *error) {
    const struct daemon_options *options = instance->options;
    if (!options->cache_disk || options->vocab_only) return true;
    if (options->no_prefix_cache) {
        log_warning("--cache-dir is not used with --no-prefix-cache");
        return true;
    }
    instance->status.disk_tier = instance->disk_tier = disk_tier_open(options->cache_dir, options->cache_disk, error);
    if (!instance->disk_tier) return false;
    struct disk_tier_counters held = disk_tier_count(instance->disk_tier);
    log_info("%s holds %s of the KV cache, and may take %s", held.path, size_format(held.bytes).text,
             size_format(held.max_bytes).text);
    server_publish(instance->server, &instance->status);
    return true;
}

bool instance_listen(struct instance *instance, struct error *error) {
    const struct daemon_options *options = instance->options;
    if (!instance_choose_kernels(instance, error)) return false;
    instance->status.vocab_only = options->vocab_only;
    instance->server = server_start(&options->access, &instance->status, error);
    return instance->server && (open_disk_tier(instance, error) || announce_failure(instance, error));
}

static void publish_model(struct instance *instance) {
    opened_files_record(NULL);
    instance->status.path = instance->checkpoint->path;
    instance->status.files = &instance->files;
    instance->status.vocabulary = &instance->vocabulary;
    if (!instance->options->vocab_only) instance->status.description = &instance->description;
    server_publish(instance->server, &instance->status);
}

static bool check_deferral(const struct instance *instance, struct error *error) {
    int deferred = instance->options->deferred_experts, chosen = instance->description.routing.top_k;
    if (deferred <= chosen) return true;
    return fail(error, "--deferred-experts is %d, and this model sends a token to %d routed experts; lower it",
                deferred, chosen);
}

bool instance_profile(struct instance *instance, struct error *error) {
    instance->inheritance.descriptor = -1;
    if (!instance_choose_kernels(instance, error) || !instance_describe(instance, NULL, error) ||
        !check_deferral(instance, error) || !instance_load(instance, error))
        return false;
    pinning_finish(instance->pinning);
    return profile_print(&(struct profile){instance->model, &instance->description, &instance->plan, instance->kernels,
                                           instance->workers.count, instance->options->profile_tokens},
                         stdout, error);
}

static void announce_ready(struct instance *instance, const char *name) {
    instance->status.ready = true;
    server_publish(instance->server, &instance->status);
    if (!instance->stopping) service_ready(name, server_endpoints(instance->server));
}

bool instance_make_engine(struct instance *instance, struct error *error) {
    const struct daemon_options *options = instance->options;
    struct daemon_status *status = &instance->status;
    status->ngram = options->speculation == SPECULATION_AUTO || options->speculation == SPECULATION_NGRAM;
    status->mtp_layer = description_draft_method(&instance->description) != DRAFT_NONE;
    struct engine_setup setup = {
        .model = instance->model,
        .capacity = &instance->plan.capacity,
        .vocabulary = (int)instance->description.vocabulary,
        .eos_ids = instance->vocabulary.eos_ids,
        .eos_count = instance->vocabulary.eos_count,
        .expert_slots = expert_slots(&instance->description),
        .kernels = instance->kernels,
        .prefix_caching = !options->no_prefix_cache,
        .tiers = instance->kv_tiers.tiers,
        .identity = instance->kv_tiers.identity,
        .defers_experts = model_defers_experts(instance->model),
        .ngram = status->ngram,
        .on_gpus = instance->plan.devices > 1,
        .repeats_without_drafts = options->hot_experts == HOT_EXPERTS_FROZEN && instance->plan.devices > 1,
        .draft_tokens = options->draft_tokens,
    };
    status->tiers = instance->kv_tiers.tiers;
    status->expert_statistics = &instance->experts.statistics;
    status->engine = engine_create(&setup, error);
    return status->engine;
}

static bool serve(struct instance *instance, struct error *error) {
    struct engine *engine = instance->status.engine;
    if (!counts_saver_start(&instance->saver, &instance->counts, engine, error)) return false;
    announce_ready(instance, instance->description.name);
    while (engine_wait(engine)) {
        instance->stepping = true;
        pinning_pause(instance->pinning);
        bool ok = engine_step(engine, error);
        pinning_resume(instance->pinning);
        instance->stepping = false;
        if (!ok) return false;
    }
    engine_flush(engine);
    if (instance->saver.running && !engine_refresh_counts(engine, error))
        log_debug("the latest expert counts are lost: %s", error->message);
    return true;
}

static bool serve_vocabulary(struct instance *instance, struct error *error) {
    const char *path = instance->options->model;
    fd_store_release(&instance->inheritance, "--vocab-only needs none");
    kv_tiers_release_inherited(&instance->kv_tiers);
    instance->checkpoint = checkpoint_open(path, CHECKPOINT_VOCABULARY, error);
    if (!instance->checkpoint || !vocabulary_load(instance->checkpoint, family_chat_template(instance->checkpoint),
                                                  &instance->vocabulary, error))
        return false;
    publish_model(instance);
    if (!instance->vocabulary.tokenizer) return fail(error, "%s holds no tokenizer for --vocab-only to serve", path);
    announce_ready(instance, "the tokenizer alone");
    return true;
}

static bool serve_model(struct instance *instance, struct error *error) {
    if (!instance_describe(instance, &instance->vocabulary, error) || !check_deferral(instance, error)) return false;
    publish_model(instance);
    return instance_load(instance, error) && instance_make_engine(instance, error) && serve(instance, error);
}

bool instance_run(struct instance *instance, struct error *error) {
    service_starting("reading the model's headers");
    instance->inheritance.descriptor = -1;
    if (!instance->cluster.link) fd_store_inherit(&instance->inheritance, instance->kv_tiers.inherited);
    opened_files_record(&instance->files); /* until publish_model */
    bool ok = (instance->options->vocab_only ? serve_vocabulary : serve_model)(instance, error);
    fd_store_close(&instance->inheritance);
    /* A step that was told to stop has not failed. */
    return ok || instance->stopping || announce_failure(instance, error);
}

static bool load_share(struct instance *instance, struct error *error) {
    instance->planned = cluster_take_share(&instance->cluster, instance->checkpoint, &instance->description,
                                           instance->options->placement, &instance->plan, &instance->workers, error);
    if (!instance->planned) return false;
    const struct holder_plan *own = &instance->plan.holder[HOLDER_STORE];
    log_info("rank %d takes %lld routed experts, %s, with %d threads and the %s kernels", instance->cluster.launch.rank,
             (long long)own->experts, size_format(own->weights).text, instance->workers.count, instance->kernels->name);
    return (instance->store = store_create(&instance->plan, 0, error)) && instance_fill_store(instance, error) &&
           store_protect(instance->store, error) &&
           expert_table_init(&instance->experts, &instance->description, &instance->plan, instance->store->base, error);
}

static void stop_following(void *instance, const char *failure) {
    (void)failure;
    ((struct instance *)instance)->stopping = true;
}

bool instance_follow(struct instance *instance, struct error *error) {
    if (!instance_join(instance, error)) return false;
    link_watch(instance->cluster.link, stop_following, instance);
    bool ok = instance_choose_kernels(instance, error) && instance_describe(instance, NULL, error) &&
              load_share(instance, error) &&
              cluster_serve(&instance->cluster,
                            &(struct cpu_setup){&instance->description, &instance->plan, &instance->workers,
                                                instance->kernels, instance->store->base, &instance->experts,
                                                &instance->stopping, NULL, NULL},
                            error);
    return ok || instance->stopping;
}

void instance_stop(struct instance *instance) {
    instance->stopping = true;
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
    engine_destroy(instance->status.engine);
    server_destroy(instance->server);
    tiers_destroy(instance->kv_tiers.tiers);
    disk_tier_close(instance->disk_tier);
    if (instance->model) model_destroy(instance->model);
    kv_tiers_close(&instance->kv_tiers);
    kv_slots_free(&instance->kv_slots);
    pinning_destroy(instance->pinning);
    disk_destroy(instance->disk);
    ngram_rows_destroy(instance->ngram_rows);
    cluster_free(&instance->cluster);
    expert_table_free(&instance->experts);
    if (instance->store) store_destroy(instance->store);
    if (instance->planned) {
        plan_free(&instance->plan);
        workers_free(&instance->workers);
    }
    expert_counts_close(&instance->counts);
    opened_files_free(&instance->files);
    vocabulary_free(&instance->vocabulary);
    description_free(&instance->description);
    if (instance->checkpoint) checkpoint_close(instance->checkpoint);
}
