/* The Status and Model replies. */
#include "daemon/server/status.h"
#include "daemon/placement/ngram.h"
#include "daemon/store/ngram_rows.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/tiers/tiers.h"
#include "daemon/placement/roles.h"
#include "proto/support/kernel_files.h"

struct model_message {
    Kmoe__Model model;
    Kmoe__Sampling sampling;
    char hash[2 * sizeof((struct vocabulary *)NULL)->hash + 1];
    char name[256], path[4096];
    void *files; /* for the caller of fill_model to free */
};

/* Protobuf's strings must be UTF-8, and names from files need not be: each stray byte becomes a "?". */
static char *copy_as_utf8(char *out, size_t size, const char *text) {
    snprintf(out, size, "%s", text);
    for (uint8_t *at = (uint8_t *)out; *at; at++) {
        if (*at < 0x80) continue;
        int following = *at < 0xc2 || *at > 0xf4 ? 0 : 1 + (*at >= 0xe0) + (*at >= 0xf0);
        uint8_t low = *at == 0xe0 ? 0xa0 : *at == 0xf0 ? 0x90 : 0x80;
        uint8_t high = *at == 0xed ? 0x9f : *at == 0xf4 ? 0x8f : 0xbf;
        bool valid = following && at[1] >= low && at[1] <= high;
        for (int i = 2; valid && i <= following; i++) valid = at[i] >> 6 == 2;
        if (valid)
            at += following;
        else
            *at = '?';
    }
    return out;
}

static Kmoe__Sampling *fill_sampling(Kmoe__Sampling *sampling, const struct sampling_defaults *advice) {
    kmoe__sampling__init(sampling);
    sampling->temperature = advice->temperature;
    sampling->top_k = (uint32_t)advice->top_k;
    sampling->top_p = advice->top_p;
    sampling->min_p = advice->min_p;
    sampling->repetition_penalty = advice->repetition_penalty;
    return sampling;
}

/* One allocation holds the pointers, the messages and the paths. */
static bool fill_files(struct model_message *message, const struct opened_files *opened) {
    size_t count = opened->count, size = 1 + count * (sizeof(Kmoe__ModelFile *) + sizeof(Kmoe__ModelFile));
    for (size_t i = 0; i < count; i++) size += strlen(opened->files[i].file.path) + 1;
    Kmoe__ModelFile **pointers = message->files = malloc(size);
    if (!pointers) return false;
    Kmoe__ModelFile *files = (Kmoe__ModelFile *)(pointers + count);
    char *text = (char *)(files + count);
    for (size_t i = 0; i < count; i++) {
        const struct checkpoint_file *file = &opened->files[i].file;
        kmoe__model_file__init(pointers[i] = &files[i]);
        files[i].path = copy_as_utf8(text, strlen(file->path) + 1, file->path);
        files[i].size = file->size;
        files[i].inode = file->inode;
        files[i].modified_ns = file->modified;
        files[i].changed_ns = file->changed;
        files[i].content_hash = opened->files[i].content_hash;
        text += strlen(text) + 1;
    }
    message->model.n_files = count;
    message->model.files = pointers;
    return true;
}

/* The vocabulary must be known. NULL if memory is short. */
static Kmoe__Model *fill_model(struct model_message *message, const struct daemon_status *info) {
    const struct vocabulary *vocabulary = info->vocabulary;
    const struct description *description = info->description;
    Kmoe__Model *model = &message->model;
    kmoe__model__init(model);
    if (!fill_files(message, info->files)) return NULL;
    model->name =
        copy_as_utf8(message->name, sizeof message->name, description ? description->name : basename(info->path));
    model->path = copy_as_utf8(message->path, sizeof message->path, info->path);
    model->n_eos_ids = vocabulary->eos_count;
    model->eos_ids = vocabulary->eos_ids;
    if (vocabulary->advice.given) model->sampling = fill_sampling(&message->sampling, &vocabulary->advice);
    if (vocabulary->tokenizer) {
        for (size_t i = 0; i < sizeof vocabulary->hash; i++)
            snprintf(message->hash + 2 * i, 3, "%02x", vocabulary->hash[i]);
        model->tokenizer_hash = message->hash;
    }
    if (!description) return model;
    model->family = (char *)description->family;
    model->layers = description->layers;
    model->experts = description->routing.experts;
    model->experts_per_token = description->routing.top_k;
    model->vocabulary = description->vocabulary;
    model->context_limit = description->context;
    return model;
}

enum { MAX_NODES = 256 };

struct plan_messages {
    Kmoe__Load load;
    Kmoe__Kernels kernels;
    char draft_model[PATH_MAX], speculation[64];
    Kmoe__Cache cache;
    Kmoe__Device devices[MAX_DEVICES];
    Kmoe__Device *pointers[MAX_DEVICES];
    char names[MAX_DEVICES][160];
    Kmoe__Node nodes[MAX_NODES];
    Kmoe__Node *node_pointers[MAX_NODES];
    Kmoe__ExpertCache expert_cache;
    Kmoe__Disk disk;
    Kmoe__NgramTable ngram_table;
    Kmoe__Host hosts[MAX_HOSTS];
    Kmoe__Host *host_pointers[MAX_HOSTS];
    char host_names[MAX_HOSTS][LINK_NAME_BYTES];
};

static void fill_device(struct plan_messages *messages, const struct daemon_status *info, int index) {
    const struct device_plan *planned = &info->plan->device[index];
    Kmoe__Device *device = messages->pointers[index] = &messages->devices[index];
    kmoe__device__init(device);
    device->name = messages->names[index];
    if (index == DEVICE_HOST)
        snprintf(device->name, sizeof *messages->names, "host");
    else
        snprintf(device->name, sizeof *messages->names, "gpu%d (%s)", index - 1, info->gpu_names[index - 1]);
    device->weight_bytes = planned->weights + planned->pool_weights;
    device->cache_bytes = planned->cache;
    device->other_bytes = planned->workspace + planned->staging + planned->overhead;
    device->supply_bytes = planned->supply;
    device->read_bytes_per_token = planned->read_per_token;
    device->experts = info->expert_statistics ? info->expert_statistics->on_device[index] : info->experts[index];
    for (int layer = 0; layer < info->description->layers; layer++)
        device->attention_layers += info->plan->layer[layer].attention == index;
}

static void fill_nodes(Kmoe__Status *status, struct plan_messages *messages, const struct plan *plan) {
    status->nodes = messages->node_pointers;
    for (const struct shard_plan *shard = plan->shard; shard < plan->shard + plan->shards; shard++) {
        size_t n = 0;
        while (n < status->n_nodes && messages->nodes[n].id != (uint32_t)shard->node) n++;
        if (n == MAX_NODES) continue;
        if (n == status->n_nodes) kmoe__node__init(status->nodes[status->n_nodes++] = &messages->nodes[n]);
        messages->nodes[n].id = shard->node;
        messages->nodes[n].weight_bytes += shard->size;
    }
}

static Kmoe__NgramTable *fill_ngram_table(Kmoe__NgramTable *table, const struct daemon_status *info) {
    struct ngram_statistics statistics = ngram_rows_statistics(info->ngram_rows);
    kmoe__ngram_table__init(table);
    table->bytes = ngram_table_bytes(info->description->ngram);
    table->in_ram = statistics.in_ram;
    table->needed_rows = statistics.needed;
    table->read_rows = statistics.read;
    table->wait_seconds = statistics.wait_seconds;
    table->failures = statistics.failures;
    return table;
}

static Kmoe__ExpertCache *fill_expert_cache(Kmoe__ExpertCache *cache, const struct daemon_status *info) {
    const struct expert_statistics *statistics = info->expert_statistics;
    kmoe__expert_cache__init(cache);
    cache->experts = statistics->cached;
    cache->slots = info->cache_slots;
    cache->follows_routing = info->moves_experts;
    cache->hits = statistics->hits;
    cache->misses = statistics->misses;
    cache->link_misses = statistics->fetched;
    cache->uploads = statistics->uploads;
    cache->kept = statistics->kept;
    return cache;
}

static Kmoe__Disk *fill_disk(Kmoe__Disk *disk, const struct daemon_status *info) {
    struct disk_statistics statistics = disk_statistics(info->disk);
    kmoe__disk__init(disk);
    disk->experts = info->plan->holder[HOLDER_DISK].experts;
    disk->weight_bytes = info->plan->holder[HOLDER_DISK].weights;
    disk->cache_bytes = info->plan->device[DEVICE_HOST].staging;
    disk->hits = statistics.hits;
    disk->misses = statistics.misses;
    disk->guesses = statistics.prefetches;
    disk->good_guesses = statistics.good_prefetches;
    disk->read_bytes = statistics.read_bytes;
    disk->wait_seconds = statistics.wait_seconds;
    disk->failures = statistics.failures;
    return disk;
}

static Kmoe__Host *fill_host(struct plan_messages *messages, const struct daemon_status *info, int rank) {
    struct exchange_statistics statistics = exchange_statistics(info->exchange, rank);
    const struct holder_plan *planned = &info->plan->holder[rank];
    Kmoe__Host *host = &messages->hosts[rank];
    kmoe__host__init(host);
    host->rank = rank;
    host->name = copy_as_utf8(messages->host_names[rank], LINK_NAME_BYTES, info->host_names[rank].text);
    host->experts = planned->experts;
    host->weight_bytes = planned->weights;
    host->supply_bytes = planned->supply;
    host->exchanges = statistics.exchanges;
    host->sent_bytes = statistics.sent_bytes;
    host->received_bytes = statistics.received_bytes;
    host->wait_seconds = statistics.wait_seconds;
    return host;
}

static char *name_speculation(struct plan_messages *messages, const struct daemon_status *info) {
    const struct description *drafter = info->description->drafter;
    const char *name = !drafter ? "mtp" : drafter->drafting.method == DRAFT_MODEL ? "model" : drafter->family;
    if (!info->mtp_layer) return info->ngram ? "lookup" : "off";
    snprintf(messages->speculation, sizeof messages->speculation, "%s%s", name, info->ngram ? "+lookup" : "");
    return messages->speculation;
}

static void fill_plan(Kmoe__Status *status, struct plan_messages *messages, const struct daemon_status *info) {
    const struct plan *plan = info->plan;
    for (int device = 0; device < plan->devices; device++) fill_device(messages, info, device);
    status->n_devices = plan->devices;
    status->devices = messages->pointers;
    fill_nodes(status, messages, plan);
    if (info->cache_slots && info->expert_statistics)
        status->expert_cache = fill_expert_cache(&messages->expert_cache, info);
    if (info->disk) status->disk = fill_disk(&messages->disk, info);
    if (info->ngram_rows) status->ngram_table = fill_ngram_table(&messages->ngram_table, info);
    status->hosts = messages->host_pointers;
    for (int rank = 1; info->exchange && rank <= plan->followers; rank++)
        status->hosts[status->n_hosts++] = fill_host(messages, info, rank);

    kmoe__load__init(status->load = &messages->load);
    status->load->done_bytes = info->load.bytes_done;
    status->load->total_bytes = info->load.bytes_total;
    status->load->seconds = info->load.seconds;
    status->load->adopted = info->adopted;

    kmoe__kernels__init(status->kernels = &messages->kernels);
    status->kernels->cpu = (char *)info->kernels;
    status->kernels->threads = info->threads;
    status->kernels->shards = plan->shards;
    status->kernels->gpus = plan->devices - 1;
    status->kernels->graphs = info->graphs;
    status->kernels->deferred_experts = info->deferred_experts;
    status->kernels->guided_drafts = info->engine ? engine_max_drafts(info->engine) : 0;
    if (info->engine) status->kernels->speculation = name_speculation(messages, info);
    if (info->mtp_layer && info->description->draft_path)
        status->kernels->draft_model =
            copy_as_utf8(messages->draft_model, sizeof messages->draft_model, info->description->draft_path);

    kmoe__cache__init(status->cache = &messages->cache);
    status->cache->context = plan->capacity.context;
    status->cache->type = (char *)cache_type_name(plan->capacity.cache_type);
    status->cache->total_tokens = (uint64_t)plan->capacity.pages * PAGE_TOKENS;
    status->cache->chunk = plan->capacity.chunk;
    status->cache->wants_branch_points = plan->capacity.states || plan->capacity.window;
}

static void fill_statistics(Kmoe__Status *status, struct engine *engine) {
    struct engine_statistics statistics = engine_statistics(engine);
    status->cache->used_tokens = (uint64_t)statistics.used_pages * PAGE_TOKENS;
    status->queue->running = statistics.running;
    status->queue->waiting = statistics.waiting;
    status->queue->finished = statistics.finished;
    status->rates->prefill_tokens = statistics.prefill_tokens;
    status->rates->prefill_seconds = statistics.prefill_seconds;
    status->rates->decode_tokens = statistics.decode_tokens;
    status->rates->decode_seconds = statistics.decode_seconds;
    status->rates->passes = statistics.passes;
    status->rates->cached_tokens = statistics.cached_tokens;
    status->rates->drafted_tokens = statistics.drafted_tokens;
    status->rates->accepted_tokens = statistics.accepted_tokens;
    status->queue->preemptions = statistics.preemptions;
    status->cache->clearing = statistics.clearing;
    status->cache->kept_tokens = (uint64_t)statistics.kept_pages * PAGE_TOKENS;
}

static void fill_tiers(Kmoe__Cache *cache, const struct tiers *tiers) {
    struct mover_counters counters = mover_count(tiers->mover);
    cache->clearing |= counters.clearing;
    cache->ram_bytes = counters.ram_bytes;
    cache->max_ram_bytes = counters.max_ram_bytes;
    cache->tokens_from_ram = counters.pages_from_ram * PAGE_TOKENS;
    cache->tokens_from_folder = counters.pages_from_disk * PAGE_TOKENS;
}

static Kmoe__CacheFolder *fill_cache_folder(Kmoe__CacheFolder *folder, char path[PATH_MAX], struct disk_tier *tier) {
    struct disk_tier_counters counters = disk_tier_count(tier);
    kmoe__cache_folder__init(folder);
    folder->path = copy_as_utf8(path, PATH_MAX, counters.path);
    folder->records = counters.records;
    folder->bytes = counters.bytes;
    folder->max_bytes = counters.max_bytes;
    folder->read_bytes = counters.read_bytes;
    folder->written_bytes = counters.written_bytes;
    folder->damaged_records = counters.damaged_records;
    folder->failed_writes = counters.failed_writes;
    return folder;
}

bool reply_status(uint64_t id, const struct daemon_status *info, double uptime, bool with_counts, zmq_msg_t *message) {
    struct model_message model = {0};
    struct plan_messages plan;
    Kmoe__Queue queue = KMOE__QUEUE__INIT;
    Kmoe__Rates rates = KMOE__RATES__INIT;
    Kmoe__Status status = KMOE__STATUS__INIT;
    status.daemon_version = KMOE_VERSION;
    status.pid = getpid();
    status.uptime_seconds = uptime;
    status.resident_bytes = 1024 * kernel_file_number("/proc/self", "status", "VmRSS:", 0);
    status.vocab_only = info->vocab_only;
    Kmoe__CacheFolder folder;
    char folder_path[PATH_MAX];
    if (info->disk_tier) status.cache_folder = fill_cache_folder(&folder, folder_path, info->disk_tier);
    status.stopping = info->stopping;
    if (info->plan) {
        status.state = KMOE__STATUS__STATE__LOADING;
        fill_plan(&status, &plan, info);
    }
    if (info->plan && info->engine) {
        status.queue = &queue;
        status.rates = &rates;
        fill_statistics(&status, info->engine);
        if (info->tiers) fill_tiers(status.cache, info->tiers);
        if (with_counts && !(status.expert_counts = calloc(expert_slots(info->description) + 1, sizeof(uint64_t))))
            return false;
        if (with_counts) engine_expert_counts(info->engine, status.expert_counts);
        status.n_expert_counts = with_counts ? expert_slot(info->description, info->description->layers, 0) : 0;
    }
    struct error fault;
    char fault_text[sizeof fault.message];
    if ((info->disk && !disk_is_well(info->disk, &fault)) ||
        (info->ngram_rows && !ngram_rows_are_well(info->ngram_rows, &fault)))
        status.fault = copy_as_utf8(fault_text, sizeof fault_text, fault.message);
    if (info->ready) status.state = KMOE__STATUS__STATE__READY;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_STATUS;
    reply.status = &status;
    bool ok = (!info->vocabulary || (status.model = fill_model(&model, info))) && reply_pack(&reply, id, true, message);
    free(model.files);
    free(status.expert_counts);
    return ok;
}

/* The tokenizer is already serialized, and protobuf-c writes an unknown field's bytes as they are: its length, then
 * its value. */
static bool wrap_tokenizer(const struct vocabulary *vocabulary, ProtobufCMessageUnknownField *field) {
    enum { MAX_VARINT_BYTES = 10 };
    field->tag = protobuf_c_message_descriptor_get_field_by_name(&kmoe__description__descriptor, "tokenizer")->id;
    field->wire_type = PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    field->data = malloc(MAX_VARINT_BYTES + vocabulary->tokenizer_size);
    if (!field->data) return false;
    size_t length = vocabulary->tokenizer_size;
    for (; length >= 0x80; length >>= 7) field->data[field->len++] = (uint8_t)length | 0x80;
    field->data[field->len++] = (uint8_t)length;
    memcpy(field->data + field->len, vocabulary->tokenizer, vocabulary->tokenizer_size);
    field->len += vocabulary->tokenizer_size;
    return true;
}

bool reply_description(uint64_t id, const struct daemon_status *info, const char *known_hash, zmq_msg_t *message) {
    struct model_message model;
    ProtobufCMessageUnknownField tokenizer = {0};
    Kmoe__Description description = KMOE__DESCRIPTION__INIT;
    bool ok = true;
    if (!(description.model = fill_model(&model, info))) return false;
    if (!info->vocabulary->tokenizer) {
        description.tokenizer_error = "the model's files hold no tokenizer, so it takes token ids only";
    } else if (strcmp(known_hash, model.hash) != 0) {
        ok = wrap_tokenizer(info->vocabulary, &tokenizer);
        description.base.n_unknown_fields = 1;
        description.base.unknown_fields = &tokenizer;
    }
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_DESCRIPTION;
    reply.description = &description;
    ok = ok && reply_pack(&reply, id, true, message);
    free(model.files);
    free(tokenizer.data);
    return ok;
}
