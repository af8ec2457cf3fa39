/* A plan as the JSON of --plan --json. Later versions may add keys; any other change raises "version". */
#include <json-c/json.h>

#include "daemon/placement/estimate.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/ngram.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/rates_file.h"
#include "daemon/placement/report.h"
#include "daemon/placement/report_pool.h"

enum { JSON_VERSION = 1 };

static void add_number(json_object *object, const char *key, int64_t value) {
    json_object_object_add(object, key, json_object_new_int64(value));
}

static void add_text(json_object *object, const char *key, const char *text) {
    json_object_object_add(object, key, text ? json_object_new_string(text) : NULL);
}

static json_object *add_child(json_object *object, const char *key, json_object *child) {
    json_object_object_add(object, key, child);
    return child;
}

static json_object *append_object(json_object *array) {
    json_object *object = json_object_new_object();
    json_object_array_add(array, object);
    return object;
}

static void add_real(json_object *object, const char *key, double value) {
    json_object_object_add(object, key, json_object_new_double(value));
}

static void add_rope(json_object *object, const struct rope *rope) {
    static const char *const types[] = {"default", "linear", "yarn", "llama3", "dynamic"};
    const struct rope_recipe *recipe = &rope->recipe;
    add_text(object, "type", types[recipe->type == ROPE_LINEAR && recipe->factor == 1 ? ROPE_DEFAULT : recipe->type]);
    add_number(object, "dims", rope->dims);
    add_real(object, "base", recipe->base);
    add_real(object, "factor", recipe->factor);
    add_real(object, "amplitude", rope->amplitude);
    if (recipe->type != ROPE_YARN) return;
    add_real(object, "original_context", recipe->original_context);
    add_real(object, "beta_fast", recipe->beta_fast);
    add_real(object, "beta_slow", recipe->beta_slow);
    json_object_object_add(object, "truncate", json_object_new_boolean(recipe->truncates));
}

static void add_drafter(json_object *object, const struct description *d) {
    const struct draft_config *drafting = &d->drafter->drafting;
    add_text(object, "family", d->drafter->family);
    add_number(object, "layers", d->drafter->layers - d->layers);
    add_number(object, "hidden", d->drafter->hidden);
    add_number(object, "vocabulary", d->drafter->vocabulary);
    json_object *taps = add_child(object, "taps", json_object_new_array());
    for (int i = 0; taps && i < drafting->tap_count; i++)
        json_object_array_add(taps, json_object_new_int(drafting->tap_layers[i]));
}

static void add_routing(json_object *object, const struct routing *routing) {
    static const char *const scorings[] = {"softmax", "sigmoid", "sqrtsoftplus"};
    add_text(object, "scoring", scorings[routing->scoring]);
    add_number(object, "experts", routing->experts);
    add_number(object, "top_k", routing->top_k);
    add_number(object, "groups", routing->groups);
    add_number(object, "top_groups", routing->top_groups);
    json_object_object_add(object, "normalize", json_object_new_boolean(routing->normalize));
    add_real(object, "scale", routing->scale);
}

/* What kmoe has understood of the model's files. */
static void add_settings(json_object *object, const struct description *d) {
    const struct mixer_config *m = description_first_attention(d);
    int linear = 0, windowed = 0, indexed = 0, sparse = 0;
    for (const struct layer *layer = d->layer; layer < d->layer + d->layers; layer++) {
        linear += layer_is_recurrent(layer);
        windowed += layer->mixer.window > 0;
        indexed += layer->of[W_INDEX_Q] != NULL;
        sparse += layer->of[W_ROUTER] != NULL;
    }
    add_number(object, "layers", d->layers);
    add_number(object, "hidden", d->hidden);
    add_number(object, "moe_layers", sparse);
    add_number(object, "linear_attention_layers", linear);
    add_number(object, "sliding_window_layers", windowed);
    add_number(object, "indexer_layers", indexed);
    add_number(object, "mtp_layers", d->mtp_layers);
    if (d->drafter) add_drafter(add_child(object, "drafter", json_object_new_object()), d);
    add_number(object, "kv_heads", m->kv_heads);
    add_number(object, "head_dim", m->key_dim);
    add_real(object, "attention_scale", m->scale);
    add_rope(add_child(object, "rope", json_object_new_object()), d->ropes);
    if (d->routing.experts) add_routing(add_child(object, "routing", json_object_new_object()), &d->routing);
}

static void add_rates(json_object *object, const struct description *d, const struct rates *of_plan, int device) {
    struct rates rates = *of_plan;
    struct rate_list list;
    rate_list_make(&list, &rates, d, device);
    add_text(object, "source", rates_are_measured(&rates, device) ? "measured" : "assumed");
    for (int i = 0; i < list.count; i++) add_number(object, list.rate[i].name, (int64_t)*list.rate[i].value);
}

static void add_estimates(json_object *rows, const struct problem *problem, const struct plan *plan) {
    struct estimates estimates = estimates_of(problem, plan);
    for (const struct estimate *e = estimates.at; e < estimates.at + estimates.count; e++) {
        json_object *object = append_object(rows);
        add_number(object, "depth", e->depth);
        add_real(object, "decode", e->decode);
        add_real(object, "hit_rate", e->hit_rate);
        json_object *faster = add_child(object, "decode_at", json_object_new_array());
        for (int i = 0; i < ESTIMATED_HIT_RATES; i++) {
            if (e->decode_at[i] == 0) continue;
            json_object *point = append_object(faster);
            add_real(point, "hit_rate", HIT_RATES[i]);
            add_real(point, "decode", e->decode_at[i]);
        }
        json_object *prompts = add_child(object, "prefill", json_object_new_array());
        for (int p = 0; p < ESTIMATED_PROMPTS; p++) {
            json_object *prompt = append_object(prompts);
            add_number(prompt, "tokens", estimates.prompt_tokens[p]);
            add_real(prompt, "rate", e->prefill[p]);
        }
    }
}

static void add_pool(json_object *object, const struct description *d, const struct plan *plan, int gpu) {
    struct pool_report pool = report_pool(plan, d, gpu);
    add_number(object, "bytes", plan->device[gpu].pool);
    add_number(object, "cached_experts", pool.cached_experts);
    add_number(object, "weights", plan->device[gpu].pool_weights);
    add_number(object, "kv_page_bytes", plan->device[gpu].frame_bytes);
    add_number(object, "kv_tokens", pool.kv_tokens);
    add_number(object, "displaced_experts", pool.displaced_experts);
    add_number(object, "kv_in_ram", pool.kv_in_ram);
}

static void add_devices(json_object *devices, const struct problem *problem, const struct plan *plan) {
    for (int d = 0; d <= problem->gpus; d++) {
        const struct device_plan *device = &plan->device[d];
        json_object *object = append_object(devices);
        add_text(object, "name", report_device_name(d));
        add_number(object, "weights", device_weights(device));
        add_number(object, "cache", device->cache);
        add_number(object, "workspace", device->workspace);
        add_number(object, "staging", device->staging);
        add_number(object, "overhead", device->overhead);
        add_number(object, "total", device_total(device));
        add_number(object, "supply", device->supply);
        add_number(object, "experts", plan_expert_count(plan, problem->description, d));
        add_number(object, "read_per_token", device->read_per_token);
        add_rates(add_child(object, "rates", json_object_new_object()), problem->description, &plan->rates, d);
        if (d != DEVICE_HOST)
            add_pool(add_child(object, "pool", json_object_new_object()), problem->description, plan, d);
    }
}

static void add_holders(json_object *holders, const struct plan *plan) {
    for (int h = 1; h < HOLDERS; h++) {
        if (h > plan->followers && !plan->holder[h].experts) continue;
        json_object *object = append_object(holders);
        add_text(object, "name", report_holder_name(h).text);
        add_number(object, "weights", plan->holder[h].weights);
        add_number(object, "supply", plan->holder[h].supply);
        add_number(object, "experts", plan->holder[h].experts);
        add_number(object, "read_per_token", plan->holder[h].read_per_token);
    }
}

static void add_ngram_table(json_object *object, const struct ngram_tables *tables, const struct plan *plan) {
    add_text(object, "place", plan->device[DEVICE_HOST].ngram_table ? "ram" : "disk");
    add_number(object, "bytes", ngram_table_bytes(tables));
    add_number(object, "rows", tables->rows);
    add_number(object, "rows_per_token", ngram_token_rows(tables));
}

static void add_shards(json_object *shards, const struct plan *plan) {
    for (int s = 0; s < plan->shards; s++) {
        json_object *object = append_object(shards);
        add_number(object, "node", plan->shard[s].node);
        add_number(object, "weights", plan->shard[s].size);
        add_number(object, "on_other_nodes", max64(-plan->shard[s].spare, 0));
    }
}

static void add_layers(json_object *layers, const struct description *description, const struct plan *plan) {
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        const struct layer_plan *place = &plan->layer[layer];
        json_object *object = append_object(layers);
        add_text(object, "attention", report_device_name(place->attention));
        add_text(object, "feed_forward", report_device_name(place->feed_forward));
        add_text(object, "streamed_to", place->prefill == DEVICE_HOST ? NULL : report_device_name(place->prefill));
        json_object *experts = add_child(object, "experts", json_object_new_object());
        for (int expert = 0; expert < layer_experts(description, layer); expert++) {
            struct place_name name = report_expert_place(plan, description, layer, expert);
            json_object *list = json_object_object_get(experts, name.text);
            json_object_array_add(list ? list : add_child(experts, name.text, json_object_new_array()),
                                  json_object_new_int(expert));
        }
    }
}

bool report_json(const struct problem *problem, const struct plan *plan, const char *refusal, FILE *out,
                 struct error *error) {
    json_object *root = json_object_new_object();
    if (!root) return fail_memory(error);
    add_number(root, "version", JSON_VERSION);
    add_text(root, "model", problem->description->name);
    add_text(root, "family", problem->description->family);
    add_text(root, "draft_model", problem->description->draft_path);
    add_settings(add_child(root, "settings", json_object_new_object()), problem->description);
    json_object_object_add(root, "fits", json_object_new_boolean(!refusal));
    add_text(root, "refusal", refusal);
    add_number(root, "context", plan->capacity.context);
    add_number(root, "cache_tokens", (int64_t)plan->capacity.pages * PAGE_TOKENS);
    add_number(root, "cache_ram_bytes", plan->cache_ram);
    add_text(root, "cache_type", cache_type_name(plan->capacity.cache_type));
    add_number(root, "chunk", plan->capacity.chunk);
    add_number(root, "long_pass", plan->capacity.long_pass);
    add_number(root, "sequences", plan->capacity.sequences);
    add_number(root, "states", plan->capacity.states);
    add_number(root, "threads", problem->threads);
    add_devices(add_child(root, "devices", json_object_new_array()), problem, plan);
    if (!refusal) add_estimates(add_child(root, "estimates", json_object_new_array()), problem, plan);
    add_number(root, "store_bytes", plan->holder[HOLDER_STORE].weights);
    add_number(root, "pinned_bytes", plan->pinned);
    add_holders(add_child(root, "elsewhere", json_object_new_array()), plan);
    if (problem->description->ngram)
        add_ngram_table(add_child(root, "ngram_table", json_object_new_object()), problem->description->ngram, plan);
    add_shards(add_child(root, "shards", json_object_new_array()), plan);
    add_text(root, "embedding", report_device_name(plan->embedding));
    add_text(root, "head", report_device_name(plan->head));
    add_layers(add_child(root, "layers", json_object_new_array()), problem->description, plan);
    const char *text = json_object_to_json_string_ext(root, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    if (text) fprintf(out, "%s\n", text);
    json_object_put(root);
    return text || fail_memory(error);
}
