/* Bringing a model into memory: its plan, and then the weights, from an earlier daemon or from its files. */
#include <stdlib.h>

#include "daemon/backend/sizing.h"
#include "daemon/instance.h"
#include "daemon/placement/roles.h"
#include "proto/support/log.h"
#include "proto/support/nvidia.h"
#include "proto/support/size.h"

/* Returns whether the host has a GPU that the user has not hidden. CUDA gives the same error for several causes, so
 * `reason` gains any that the host's files show, with its cure. */
static bool explain_missing_gpus(struct error *reason) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if ((visible && (!*visible || *visible == '-')) || !(nvidia_gpu_count("") || nvidia_is_under_wsl(""))) return false;
    struct nvidia_obstacle obstacle = nvidia_find_obstacle("");
    struct error cause = *reason;
    if (obstacle.cause) error_set(reason, "%s (on Debian: %s); %s", obstacle.cause, obstacle.cure, cause.message);
    return true;
}

bool instance_find_gpus(struct instance *instance, struct placement_request *request, struct error *error) {
    const struct daemon_options *options = instance->options;
    int wanted = options->placement.gpus;
    *request = (struct placement_request){
        .backends = &cpu_and_cuda_sizing,
        .description = &instance->description,
        .options = options->placement,
        .expert_counts = instance->counts.counts,
        .optional_mtp = options->speculation == SPECULATION_MTP || options->draft_model ? NULL : &instance->description,
        .neighbours = instance->cluster.launch.neighbours,
    };
    /* A plan for GPUs that the options describe in full opens no real one. */
    bool described = options->plan && options->placement.vram_count > (wanted == GPUS_ALL ? 1 : 0);
    if (wanted == 0 || described) return true;
    struct error reason;
    request->gpu_count = gpu_discover(instance->gpus, wanted == GPUS_ALL ? MAX_GPUS : wanted, &reason);
    for (int i = 0; i < request->gpu_count; i++)
        request->gpu_offers[i] =
            (struct gpu_offer){instance->gpus[i].name, instance->gpus[i].free_bytes, instance->gpus[i].shared};
    if (request->gpu_count) return true;
    bool overlooked = explain_missing_gpus(&reason);
    if (wanted != GPUS_ALL && !options->plan)
        return fail(error, "--gpus %d asks for GPUs, but none is usable: %s; with --gpus 0 the CPU runs the model",
                    wanted, reason.message);
    if (overlooked)
        log_warning("this host has an NVIDIA GPU that kmoed cannot use, so the CPU runs the model: %s. \"kmoe doctor\" "
                    "says more, and --gpus 0 silences this",
                    reason.message);
    else if (options->plan)
        log_info("no GPU is usable here: %s", reason.message);
    else
        log_info("the CPU runs the model, as no GPU is usable: %s", reason.message);
    return true;
}

static void drop_plan(struct instance *instance) {
    kv_slots_free(&instance->kv_slots);
    plan_free(&instance->plan);
    workers_free(&instance->workers);
}

/* Where the driver will not pin what a plan needs, the next plan has half of that. */
static bool plan_and_pin(struct instance *instance, struct placement_request request, struct error *error) {
    for (int64_t refused = INT64_MAX;;) {
        if (!placement_decide(&request, &instance->plan, &instance->workers, error)) return false;
        if (kv_slots_take(&instance->kv_slots, &instance->description, &instance->plan)) return true;
        int64_t need = kv_slots_pinned_need(&instance->description, &instance->plan);
        drop_plan(instance);
        if (request.options.max_pinned == 1)
            return fail(error, "cannot pin %s of host memory for the GPUs; lower --chunk, or run with --gpus 0",
                        size_format(need).text);
        log_warning("the driver will not pin %s of host memory, so a new plan keeps less of the KV cache in RAM and "
                    "takes fewer tokens of a prompt at once",
                    size_format(need).text);
        refused = min64(refused / 2, need);
        request.options.max_pinned = refused / 2 < PINNED_RING_BYTES ? 1 : refused / 2;
    }
}

/* Plans as the daemon that left the weights did, and keeps that plan if it puts the same bytes in the same places. */
static bool plan_as_before(struct instance *instance, struct placement_request request) {
    const struct inheritance *kept = &instance->inheritance;
    struct error error;
    request.held_bytes = kept->record.weight_bytes;
    request.sizing_memory = kept_memory_read_note(instance->kv_tiers.inherited[KEPT_KV_POOL]);
    if (kept->record.expert_slots >= expert_slots(&instance->description)) request.expert_counts = kept->expert_counts;
    for (int i = 0; i < request.gpu_count; i++)
        request.gpu_offers[i].free_bytes = min64(request.gpu_offers[i].free_bytes, kept->record.gpu_free_bytes[i]);
    /* A GPU that has come since is worth a new load. */
    if (request.gpu_count && !kept->record.gpu_free_bytes[request.gpu_count - 1]) return false;
    if (!plan_and_pin(instance, request, &error)) return false;
    if (fd_store_digest_placement(&instance->description, &instance->plan) == kept->record.placement) return true;
    drop_plan(instance);
    return false;
}

static void publish_plan(struct instance *instance) {
    struct daemon_status *status = &instance->status;
    status->plan = &instance->plan;
    status->kernels = instance->kernels->name;
    status->threads = instance->workers.count;
    status->deferred_experts = instance->options->deferred_experts;
    status->graphs = instance->plan.devices > 1 && !instance->options->no_graphs;
    status->adopted = instance->inheritance.descriptor >= 0;
    for (int device = 0; device < instance->plan.devices; device++) {
        status->experts[device] = plan_expert_count(&instance->plan, &instance->description, device);
        if (device != DEVICE_HOST) status->gpu_names[device - 1] = instance->gpus[device - 1].name;
    }
    for (int64_t slot = 0; instance->plan.cached && slot < expert_slots(&instance->description); slot++)
        status->cache_slots += instance->plan.cached[slot].gpu != DEVICE_HOST;
    status->moves_experts = instance->options->placement.moves_experts;
    if (instance->server) server_publish(instance->server, status);
    log_info("CPU kernels: %s", status->kernels);
}

static bool make_plan(struct instance *instance, struct store_record *record, struct error *error) {
    struct inheritance *kept = &instance->inheritance;
    struct placement_request request;
    if (!instance_find_gpus(instance, &request, error) || !instance_calibrate(instance, &request, error) ||
        !cluster_take_offers(&instance->cluster, instance->checkpoint, &request, error))
        return false;
    request.held_cache_bytes = kv_tiers_inherited_bytes(&instance->kv_tiers);
    *record = (struct store_record){.files = fd_store_digest_files(instance->checkpoint),
                                    .expert_slots = expert_slots(&instance->description)};
    for (int i = 0; i < request.gpu_count; i++) record->gpu_free_bytes[i] = request.gpu_offers[i].free_bytes;
    if (kept->record.files != record->files) fd_store_release(kept, "the model's files have changed");
    if (kept->descriptor >= 0 && !plan_as_before(instance, request))
        fd_store_release(kept, "their placement has changed");
    instance->planned = kept->descriptor >= 0 || plan_and_pin(instance, request, error);
    if (!instance->planned) return false;
    record->placement = fd_store_digest_placement(&instance->description, &instance->plan);
    publish_plan(instance);
    return true;
}

static bool locate_experts(struct instance *instance, struct error *error) {
    const struct plan *plan = &instance->plan;
    if (!expert_table_init(&instance->experts, &instance->description, plan, instance->store->base, error))
        return false;
    if (plan->holder[HOLDER_DISK].experts) {
        instance->status.disk = instance->disk =
            disk_create(instance->checkpoint, &instance->experts, instance->workers.count, error);
        if (!instance->disk) return false;
    }
    if (!instance->cluster.link) return true;
    if (!cluster_give_shares(&instance->cluster, &instance->experts, error)) return false;
    instance->status.host_names = instance->cluster.host_names;
    instance->status.exchange = instance->cluster.exchange;
    return true;
}

static bool open_ngram_tables(struct instance *instance, struct error *error) {
    if (!instance->description.ngram) return true;
    instance->status.ngram_rows = instance->ngram_rows =
        ngram_rows_create(instance->checkpoint, &instance->description, &instance->plan, error);
    return instance->ngram_rows;
}

/* A restart does not wait: its rows come from disk until the copy is whole. */
static void copy_ngram_tables(struct instance *instance) {
    bool waits = !instance->status.adopted;
    while (ngram_rows_copy(instance->ngram_rows, waits ? 0.25 : 0) && waits && !instance->stopping)
        service_starting("reading the n-gram table");
}

static bool make_model(struct instance *instance, const struct store_record *record, struct error *error) {
    struct inheritance *kept = &instance->inheritance;
    instance->store =
        instance->status.adopted
            ? store_adopt(&instance->plan, kept->descriptor, kept->record.weight_bytes, kept->record.huge, error)
            : store_create(&instance->plan, fd_store_record_bytes(record->expert_slots), error);
    fd_store_close(kept);
    if (!instance->store || !locate_experts(instance, error) || !open_ngram_tables(instance, error)) return false;
    struct model_setup setup = {
        .description = &instance->description,
        .plan = &instance->plan,
        .workers = &instance->workers,
        .kernels = instance->kernels,
        .host_weights = instance->store->base,
        .host_cache = instance->kv_tiers.pool.base,
        .kv_slots = instance->kv_slots.memory,
        .experts = &instance->experts,
        .deferred_experts = instance->options->deferred_experts,
        .graphs = !instance->options->no_graphs,
        .batch_overlap = instance->options->batch_overlap,
        .disk = instance->disk,
        .exchange = instance->cluster.exchange,
        .ngram_rows = instance->ngram_rows,
        .moves_experts = instance->options->placement.moves_experts,
        .shares_misses = instance->options->placement.shares_misses,
        .expert_counts = instance->counts.counts,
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
    instance->status.load = *progress;
    if (instance->server) server_publish(instance->server, &instance->status);
    service_loading(&instance->reporter, progress);
}

bool instance_fill_store(struct instance *instance, struct error *error) {
    struct load request = {
        .checkpoint = instance->checkpoint,
        .description = &instance->description,
        .plan = &instance->plan,
        .workers = &instance->workers,
        .store = instance->store,
        .gpus_only = instance->status.adopted,
        .context = instance,
        .upload = upload,
        .progress = show_progress,
        .cancel = &instance->stopping,
    };
    if (request.gpus_only)
        log_info("adopted the %s of weights that systemd kept", size_format(instance->store->size).text);
    if (request.gpus_only && instance->plan.devices == 1) return true;
    bool ok = load_weights(&request, error);
    service_loading_over(&instance->reporter);
    const struct load_progress *done = &instance->status.load;
    if (ok)
        log_info("loaded %s in %.1f s, at %s/s", size_format(done->bytes_total).text, done->seconds,
                 size_format((int64_t)done->bytes_per_second).text);
    return ok;
}

static bool protect_store(struct instance *instance, struct error *error) {
    if (!instance->plan.pinned) return store_protect(instance->store, error);
    store_lock(instance->store);
    instance->pinning = pinning_start(gpu_module(), &instance->plan, instance->store, error);
    return instance->pinning;
}

/* Only a daemon that serves has any. */
static bool open_kv_tiers(struct instance *instance, const struct store_record *record, struct error *error) {
    struct kv_tiers_setup setup = {
        .description = &instance->description,
        .plan = &instance->plan,
        .files = &instance->files,
        .files_digest = record->files,
        .isa = instance->kernels->name,
        .model = &instance->model,
        .disk = instance->disk_tier,
        .uses_ram = instance->options->placement.cache_ram != CACHE_RAM_NONE,
        .lasting = fd_store_exists() && !instance->cluster.link,
    };
    return !instance->server || kv_tiers_open(&instance->kv_tiers, &setup, error);
}

bool instance_load(struct instance *instance, struct error *error) {
    struct store_record record;
    if (!make_plan(instance, &record, error) || !open_kv_tiers(instance, &record, error) ||
        !make_model(instance, &record, error))
        return false;
    kv_tiers_expect_restores(&instance->kv_tiers);
    if (!instance_fill_store(instance, error)) return false;
    if (!instance->status.adopted && !instance->cluster.link)
        fd_store_hand_over(instance->store, record, instance->counts.counts);
    kept_memory_leave_note(&instance->kv_tiers.pool, instance->plan.sizing_memory);
    kv_tiers_hand_over(&instance->kv_tiers);
    if (instance->ngram_rows) copy_ngram_tables(instance);
    if (instance->disk) disk_await_checksums(instance->disk, &instance->stopping);
    service_starting("preparing the devices");
    return model_prepare(instance->model, error) && protect_store(instance, error) &&
           cluster_await_followers(&instance->cluster, error);
}
