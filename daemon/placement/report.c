/* A plan as lines in the log, and as the tables of --plan. */
#include "daemon/placement/report.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/placement/layout.h"
#include "daemon/placement/ngram.h"
#include "daemon/placement/report_pool.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

const char *report_device_name(int device) {
    static const char *const names[MAX_DEVICES] = {"cpu",  "gpu0", "gpu1", "gpu2", "gpu3",
                                                   "gpu4", "gpu5", "gpu6", "gpu7"};
    return names[device];
}

struct place_name report_holder_name(int holder) {
    struct place_name name = {"disk"};
    if (holder != HOLDER_DISK) snprintf(name.text, sizeof name.text, "host%d", holder);
    return name;
}

struct place_name report_expert_place(const struct plan *plan, const struct description *description, int layer,
                                      int expert) {
    int holder = expert_holder(plan, description, layer, expert);
    struct place_name name = report_holder_name(holder);
    if (holder == HOLDER_STORE)
        snprintf(name.text, sizeof name.text, "%s",
                 report_device_name(plan_expert_device(plan, description, layer, expert, 0)));
    return name;
}

static bool is_listed(const struct plan *plan, int holder) {
    return holder <= plan->followers || plan->holder[holder].experts;
}

static const char *plural(int count) {
    return count == 1 ? "" : "s";
}

struct report_line {
    char text[2048];
};

static struct report_line summary(const struct problem *problem, const struct plan *plan) {
    struct report_line line;
    char states[64] = "";
    if (plan->capacity.states)
        snprintf(states, sizeof states, ", %d states for %d sequence%s", plan->capacity.states,
                 plan->capacity.sequences, plural(plan->capacity.sequences));
    else if (plan->capacity.window && plan->devices > 1)
        snprintf(states, sizeof states, ", windows for %d sequence%s", plan->capacity.sequences,
                 plural(plan->capacity.sequences));
    snprintf(line.text, sizeof line.text,
             "context length %d, KV cache %" PRId64 " tokens%s%s, chunk %d; %d thread%s, %d shard%s",
             plan->capacity.context, (int64_t)plan->capacity.pages * PAGE_TOKENS,
             plan->capacity.cache_type == CACHE_Q8 ? " in q8_0" : "", states, plan->capacity.chunk, problem->threads,
             plural(problem->threads), plan->shards, plural(plan->shards));
    return line;
}

static struct report_line ngram_line(const struct ngram_tables *tables, const struct plan *plan) {
    struct report_line line;
    snprintf(line.text, sizeof line.text, "n-gram table: %s %s; a token reads %" PRId64 " rows",
             size_format(ngram_table_bytes(tables)).text,
             plan->device[DEVICE_HOST].ngram_table ? "in RAM, among the cpu's weights" : "on disk",
             ngram_token_rows(tables));
    return line;
}

static struct report_line ram_tier_line(const struct plan *plan) {
    struct report_line line;
    snprintf(line.text, sizeof line.text, "conversations that leave the KV pool may take %s more of RAM",
             size_format(plan->cache_ram).text);
    return line;
}

void report_log(const struct problem *problem, const struct plan *plan) {
    log_info("%s", summary(problem, plan).text);
    for (int d = 0; d < plan->devices; d++) {
        if (!plan_uses(plan, d)) continue;
        const struct device_plan *device = &plan->device[d];
        log_info("%s: %s of %s; weights %s with %" PRId64 " routed experts, KV cache %s; a token reads %s",
                 report_device_name(d), size_format(device_total(device)).text, size_format(device->supply).text,
                 size_format(device_weights(device)).text, plan_expert_count(plan, problem->description, d),
                 size_format(device->cache).text, size_format(device->read_per_token).text);
        struct report_line pool;
        if (report_pool_line(plan, problem->description, d, pool.text, sizeof pool.text))
            log_info("%s: %s", report_device_name(d), pool.text);
    }
    for (int h = 1; h < HOLDERS; h++)
        if (is_listed(plan, h))
            log_info("%s: %s with %" PRId64 " routed experts, %s %s; a token reads %s", report_holder_name(h).text,
                     size_format(plan->holder[h].weights).text, plan->holder[h].experts,
                     h == HOLDER_DISK ? "through an expert cache of" : "of",
                     size_format(h == HOLDER_DISK ? plan->device[DEVICE_HOST].staging : plan->holder[h].supply).text,
                     size_format(plan->holder[h].read_per_token).text);
    if (plan->cache_ram) log_info("%s", ram_tier_line(plan).text);
    if (problem->description->ngram) log_info("%s", ngram_line(problem->description->ngram, plan).text);
}

static void print_row(const char *name, const struct device_plan *device, int64_t experts, FILE *out) {
    int64_t columns[] = {device_weights(device), device->cache,        device->workspace, device->staging,
                         device->overhead,       device_total(device), device->supply};
    fprintf(out, "%-6s", name);
    for (size_t c = 0; c < sizeof columns / sizeof *columns; c++)
        fprintf(out, " %10s", columns[c] ? size_format(columns[c]).text : "-");
    fprintf(out, " %8" PRId64 " %11s\n", experts,
            device->read_per_token ? size_format(device->read_per_token).text : "-");
}

static void print_devices(const struct problem *problem, const struct plan *plan, FILE *out) {
    fprintf(out, "%-6s %10s %10s %10s %10s %10s %10s %10s %8s %11s\n", "device", "weights", "KV cache", "workspace",
            "staging", "overhead", "total", "supply", "experts", "read/token");
    for (int d = 0; d <= problem->gpus; d++)
        print_row(report_device_name(d), &plan->device[d], plan_expert_count(plan, problem->description, d), out);
    for (int h = 1; h < HOLDERS; h++) {
        const struct holder_plan *held = &plan->holder[h];
        struct device_plan row = {
            .weights = held->weights, .supply = held->supply, .read_per_token = held->read_per_token};
        if (is_listed(plan, h)) print_row(report_holder_name(h).text, &row, held->experts, out);
    }
    int64_t ram = problem->options->ram, total = device_total(&plan->device[DEVICE_HOST]);
    if (ram && total > ram)
        fprintf(out, "\n--ram bounds only the weights. This plan needs %s of RAM in all.\n", size_format(total).text);
    struct report_line pool;
    for (int d = 1, lines = 0; d < plan->devices; d++)
        if (report_pool_line(plan, problem->description, d, pool.text, sizeof pool.text))
            fprintf(out, "%s%s: %s\n", lines++ ? "" : "\n", report_device_name(d), pool.text);
    for (int s = 0; plan->shards > 1 && s < plan->shards; s++) {
        const struct shard_plan *shard = &plan->shard[s];
        fprintf(out, "%sshard %d: %s on NUMA node %d", s ? "" : "\n", s,
                size_format(shard->size + min64(shard->spare, 0)).text, shard->node);
        if (shard->spare < 0) fprintf(out, ", which is full, and %s on others", size_format(-shard->spare).text);
        fputc('\n', out);
    }
}

/* A layer's row, without its number. */
static struct report_line layer_row(const struct description *description, const struct plan *plan, int layer) {
    const struct layer_plan *place = &plan->layer[layer];
    int counts[MAX_DEVICES + HOLDERS] = {0}, experts = layer_experts(description, layer);
    for (int expert = 0; expert < experts; expert++) {
        int holder = expert_holder(plan, description, layer, expert);
        counts[holder ? MAX_DEVICES + holder : plan_expert_device(plan, description, layer, expert, 0)]++;
    }
    struct report_line line;
    int used = snprintf(line.text, sizeof line.text, "%-10s %-13s %-12s %s", report_device_name(place->attention),
                        report_device_name(place->feed_forward),
                        place->prefill == DEVICE_HOST ? "-" : report_device_name(place->prefill), experts ? "" : "-");
    const char *separator = "";
    for (int i = 0; i < MAX_DEVICES + HOLDERS; i++) {
        if (!counts[i]) continue;
        used += snprintf(line.text + used, sizeof line.text - used, "%s%d on %s", separator, counts[i],
                         i < MAX_DEVICES ? report_device_name(i) : report_holder_name(i - MAX_DEVICES).text);
        separator = ", ";
    }
    return line;
}

/* Equal neighbours share a row. */
static void print_layers(const struct description *description, const struct plan *plan, FILE *out) {
    fprintf(out, "\n%-8s %-10s %-13s %-12s %s\n", "layers", "attention", "feed-forward", "streamed to",
            "routed experts");
    for (int first = 0, last = 0; first < description_all_layers(description); first = ++last) {
        struct report_line row = layer_row(description, plan, first), range;
        int end = first < description->layers ? description->layers : description_all_layers(description);
        while (last + 1 < end && !strcmp(layer_row(description, plan, last + 1).text, row.text)) last++;
        snprintf(range.text, sizeof range.text, last > first ? "%d-%d" : "%d", first, last);
        if (first >= description->layers)
            range = description->drafter ? (struct report_line){"drafter"} : (struct report_line){"MTP"};
        fprintf(out, "%-8s %s\n", range.text, row.text);
    }
    fprintf(out, "\nembedding on %s, head on %s\n", report_device_name(plan->embedding),
            report_device_name(plan->head));
}

void report_table(const struct problem *problem, const struct plan *plan, FILE *out) {
    const struct description *description = problem->description;
    fprintf(out, "%s (%s): %s\n\n", description->name, description->family, summary(problem, plan).text);
    print_devices(problem, plan, out);
    print_layers(description, plan, out);
    if (plan_streams(plan))
        fprintf(out, "an expert is streamed once for up to %d tokens of a prompt\n",
                (int)max64(plan->capacity.long_pass, plan->capacity.chunk));
    if (plan->cache_ram) fprintf(out, "%s\n", ram_tier_line(plan).text);
    if (description->ngram) fprintf(out, "%s\n", ngram_line(description->ngram, plan).text);
    if (description->mtp_layers && description->draft_path)
        fprintf(out, "\nThe MTP layer is from %s\n", description->draft_path);
    if (description->drafter)
        fprintf(out, "\nThe drafter (%s) is from %s\n", description->drafter->family, description->draft_path);
}
