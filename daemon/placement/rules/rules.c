/* Gives each module its first matching rule, and each part of the model the device of most of its matrices. */
#include "daemon/placement/rules/rules.h"

#include <stdlib.h>

#include "daemon/placement/report.h"
#include "daemon/placement/rules/modules.h"
#include "daemon/placement/rules/rules_file.h"
#include "proto/support/log.h"

static const struct choice NO_CHOICE = {DEVICE_ANY, 0};

/* What holds for a module, and for its children unless they have rules of their own. */
struct module_scope {
    struct choice generate, prefill;
    const struct placement_rule *cover; /* a rule with "recursive: False" on this module or above it */
};

struct rule_usage {
    bool won;
    const struct placement_rule *lost_to;
};

/* The matrices so far of the part that the walk is in. */
struct ballot {
    enum part part;
    int layer, expert;
    int64_t values[MAX_DEVICES];
    int line[MAX_DEVICES];
};

/* Each is given once for a file. */
enum notice { NOTICE_SPLIT, NOTICE_PREFILL, NOTICE_TRANSFER, NOTICE_COUNT };

struct matcher {
    const struct description *description;
    const struct rules *rules;
    struct rule_usage *usage; /* [rules] */
    struct pins *pins;
    struct module_scope scope[MODULE_DEPTHS];
    const struct placement_rule *transferring; /* whose transfer_map holds */
    struct choice transfer;                    /* where that puts the current layer */
    struct ballot ballot;
    bool noticed[NOTICE_COUNT];
    struct error *error;
};

#define warn_once(matcher, notice, format, ...)                                                                        \
    do {                                                                                                               \
        if (!(matcher)->noticed[notice]) log_warning("%s: " format, (matcher)->rules->path, __VA_ARGS__);              \
        (matcher)->noticed[notice] = true;                                                                             \
    } while (0)

/* Rules that cannot win here are still tried until they have matched once, to tell hidden ones from idle ones. */
static bool find_rule(struct matcher *m, const struct torch_module *module, const struct placement_rule *cover,
                      const struct placement_rule **winner) {
    *winner = NULL;
    for (int i = 0; i < m->rules->count; i++) {
        const struct placement_rule *rule = &m->rules->at[i], *stronger = cover ? cover : *winner;
        struct rule_usage *usage = &m->usage[i];
        if (!(rule->kinds & module->kinds) || (stronger && (usage->won || usage->lost_to))) continue;
        bool found = true;
        if (rule->name && !name_pattern_search(rule->name, module->name, &found, m->error)) {
            error_prefix(m->error, "line %d", rule->line);
            return false;
        }
        if (!found) continue;
        usage->lost_to = stronger;
        usage->won = !stronger;
        if (!stronger) *winner = rule;
    }
    return true;
}

static void choose(struct matcher *m, struct choice *held, struct choice choice) {
    if (choice.device == DEVICE_ANY) return;
    *held = choice;
    if (choice.device < m->pins->gpus || (choice.device == m->pins->gpus && choice.line > m->pins->gpus_line)) return;
    m->pins->gpus = choice.device;
    m->pins->gpus_line = choice.line;
}

/* Before the first transfer, the pass runs where the model's own rule says, or else on the first GPU. */
static struct choice transfer_at(const struct matcher *m, int layer, struct choice model) {
    const struct placement_rule *rule = m->transferring;
    struct transfer_point last = {-1, model.device == DEVICE_ANY ? (struct choice){1, rule->line} : model};
    for (const struct transfer_point *t = rule->transfers; t < rule->transfers + rule->transfer_count; t++)
        if (t->layer <= layer && t->layer > last.layer) last = *t;
    return last.to;
}

static void pin_part(struct matcher *m, int device) {
    const struct ballot *ballot = &m->ballot;
    switch (ballot->part) {
    case PART_EMBEDDING:
        m->pins->embedding = device;
        break;
    case PART_HEAD:
        m->pins->head = device;
        break;
    case PART_ATTENTION:
        m->pins->layer[ballot->layer].attention = device;
        break;
    case PART_FEED_FORWARD:
        m->pins->layer[ballot->layer].feed_forward = device;
        break;
    case PART_EXPERTS:
        m->pins->expert[expert_slot(m->description, ballot->layer, ballot->expert)] = (uint8_t)device;
        break;
    }
}

static void close_ballot(struct matcher *m) {
    static const char *const parts[] = {
        [PART_ATTENTION] = "attention", [PART_FEED_FORWARD] = "feed-forward block", [PART_EXPERTS] = "routed expert"};
    const struct ballot *ballot = &m->ballot;
    int max = DEVICE_HOST;
    for (int device = 0; device < MAX_DEVICES; device++)
        if (ballot->values[device] > ballot->values[max]) max = device;
    if (ballot->values[max]) pin_part(m, max);
    for (int device = 0; device < MAX_DEVICES; device++)
        if (device != max && ballot->values[device])
            warn_once(m, NOTICE_SPLIT,
                      "lines %d and %d divide one %s of layer %d between two devices; it stays whole on %s, which "
                      "has most of it",
                      ballot->line[max], ballot->line[device], parts[ballot->part], ballot->layer,
                      report_device_name(max));
}

static void vote(struct matcher *m, const struct torch_module *module, const struct module_scope *scope) {
    const struct weight *matrix = module->matrix;
    enum part part = module->layer < 0 && module->kinds & MODULE_LINEAR ? PART_HEAD : role_part(matrix->role);
    struct ballot *ballot = &m->ballot;
    if (part != ballot->part || module->layer != ballot->layer || module->expert != ballot->expert) {
        close_ballot(m);
        *ballot = (struct ballot){.part = part, .layer = module->layer, .expert = module->expert};
    }
    struct choice generate = scope->generate, prefill = scope->prefill;
    if (generate.device != DEVICE_ANY) {
        ballot->values[generate.device] += matrix->rows * matrix->cols * (part == PART_EXPERTS ? 1 : matrix->count);
        ballot->line[generate.device] = generate.line;
    }
    if (part == PART_ATTENTION && m->transferring && generate.device != m->transfer.device)
        warn_once(m, NOTICE_TRANSFER, "line %d puts %s on %s, and transfer_map on %s; the rule holds", generate.line,
                  module->name, report_device_name(generate.device), report_device_name(m->transfer.device));
    if (prefill.device == DEVICE_ANY) return;
    if (part == PART_EXPERTS && (generate.device == DEVICE_HOST || generate.device == DEVICE_ANY))
        m->pins->layer[module->layer].prefill = prefill.device;
    else if (prefill.device != generate.device)
        warn_once(m, NOTICE_PREFILL, "line %d: prefill_device moves only routed experts that live on the CPU, not %s",
                  prefill.line, module->name);
}

static bool visit(void *context, const struct torch_module *module) {
    struct matcher *m = context;
    struct module_scope scope =
        module->depth ? m->scope[module->depth - 1] : (struct module_scope){NO_CHOICE, NO_CHOICE, NULL};
    const struct placement_rule *rule;
    if (!find_rule(m, module, scope.cover, &rule)) return false;
    if (module->kinds & MODULE_LAYER && m->transferring) {
        m->transfer = transfer_at(m, module->layer, scope.generate);
        choose(m, &scope.generate, m->transfer);
        scope.prefill = NO_CHOICE;
    }
    /* Routed experts follow the block around them only under "recursive: False". A rule of their own that names no
     * device means the CPU, as in KTransformers. */
    if (module->kinds & MODULE_EXPERTS && (!scope.cover || scope.cover->generate.device == DEVICE_ANY)) {
        scope.generate = rule ? (struct choice){DEVICE_HOST, rule->line} : NO_CHOICE;
        scope.prefill = NO_CHOICE;
    }
    if (rule) {
        if (rule->generate.device != DEVICE_ANY) scope.prefill = NO_CHOICE;
        choose(m, &scope.generate, rule->generate);
        choose(m, &scope.prefill, rule->prefill);
        if (!rule->recursive) scope.cover = rule;
        if (rule->transfer_count && module->kinds & MODULE_MODEL) m->transferring = rule;
    }
    m->scope[module->depth] = scope;
    if (module->matrix) vote(m, module, &scope);
    return true;
}

static void warn_of_idle_rules(const struct matcher *m) {
    const char *path = m->rules->path;
    for (int i = 0; i < m->rules->count; i++) {
        const struct placement_rule *rule = &m->rules->at[i], *stronger = m->usage[i].lost_to;
        if (!rule->kinds)
            log_warning("%s: line %d: this rule matches nothing, as no module is of its class", path, rule->line);
        else if (!m->usage[i].won && !stronger)
            log_warning("%s: line %d: this rule matches nothing in this model", path, rule->line);
        else if (!m->usage[i].won)
            log_warning("%s: line %d: this rule has no effect, as the rule on line %d %s", path, rule->line,
                        stronger->line, stronger->recursive ? "comes first" : "comes first or covers its modules");
        else if (rule->transfer_count && rule != m->transferring)
            log_warning("%s: line %d: transfer_map holds only in the rule for \"^model$\"", path, rule->line);
        for (int t = 0; rule == m->transferring && t < rule->transfer_count; t++)
            if (rule->transfers[t].layer >= m->description->layers)
                log_warning("%s: line %d: this model has no layer %d", path, rule->transfers[t].to.line,
                            rule->transfers[t].layer);
    }
}

bool rules_pin(const char *path, const struct description *description, struct pins *pins, struct error *error) {
    struct rules rules;
    struct matcher m = {.description = description, .rules = &rules, .pins = pins, .error = error};
    bool ok = rules_read(&rules, path, error);
    m.usage = calloc(rules.count + 1, sizeof *m.usage);
    ok = ok && (m.usage || fail_memory(error)) && modules_walk(description, visit, &m);
    if (ok) {
        close_ballot(&m);
        if (rules.names_kernels)
            log_info("%s: replace.class and the *_op keys choose nothing here; only the devices are read", path);
        warn_of_idle_rules(&m);
    } else {
        error_prefix(error, "--rules %s", path);
    }
    free(m.usage);
    rules_free(&rules);
    return ok;
}
