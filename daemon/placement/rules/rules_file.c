/* Reads the rules of an optimize-rules file. KTransformers passes over a key that is misspelt or at the wrong depth,
 * and runs another placement than was meant; here that is named. */
#include "daemon/placement/rules/rules_file.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/placement/rules/modules.h"
#include "daemon/placement/rules/yaml_file.h"
#include "proto/support/log.h"

struct rules_reader {
    yaml_document_t document;
    struct rules *rules;
    struct placement_rule *rule;
    struct error *error;
};

typedef bool entry_reader(struct rules_reader *reader, const struct yaml_entry *entry);

static bool read_mapping(struct rules_reader *reader, const yaml_node_t *node, const char *what,
                         entry_reader *read_entry) {
    struct yaml_entries entries;
    bool ok = yaml_file_entries(&reader->document, node, what, &entries, reader->error);
    for (int i = 0; ok && i < entries.count; i++) ok = read_entry(reader, &entries.at[i]);
    return ok;
}

/* Whether a word is among others, in any case. `words` has a space before and after each. */
static bool among(const char *word, const char *words) {
    char spaced[48];
    return snprintf(spaced, sizeof spaced, " %s ", word) < (int)sizeof spaced && !strchr(word, ' ') &&
           strcasestr(words, spaced);
}

static bool is_key(const struct yaml_entry *entry, const char *key) {
    return strcmp(entry->key, key) == 0;
}

static bool misplaced(struct rules_reader *reader, const struct yaml_entry *entry, const char *where) {
    return fail(reader->error, "line %d: \"%.40s\" does not belong in %s; check its spelling and its indentation",
                entry->line, entry->key, where);
}

static bool read_text(struct rules_reader *reader, const struct yaml_entry *entry, const char **text) {
    *text = yaml_file_text(entry->value);
    if (*text && !yaml_file_is_null(entry->value)) return true;
    if (entry->value->type == YAML_SEQUENCE_NODE && entry->value->data.sequence.style == YAML_FLOW_SEQUENCE_STYLE)
        return fail(reader->error, "line %d: \"%.40s\" is a list; put its value in quotes", entry->line, entry->key);
    return fail(reader->error, "line %d: \"%.40s\" needs one value; check it, and the indentation of the next line",
                entry->line, entry->key);
}

/* -1 unless the text is all digits. */
static int whole_number(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return digits && digits < 10 && !text[digits] ? (int)strtol(text, NULL, 10) : -1;
}

static bool read_device(struct rules_reader *reader, const struct yaml_entry *entry, struct choice *choice) {
    const char *text;
    if (!read_text(reader, entry, &text)) return false;
    int ordinal = strcasecmp(text, "cuda") == 0 ? 0 : strncasecmp(text, "cuda:", 5) == 0 ? whole_number(text + 5) : -1;
    *choice = (struct choice){ordinal < 0 ? DEVICE_HOST : 1 + ordinal, entry->line};
    if (ordinal < 0 ? strcasecmp(text, "cpu") == 0 : ordinal < MAX_GPUS) return true;
    return fail(reader->error,
                "line %d: \"%.40s\" is not a device that kmoe has; write cpu, cuda, or cuda:0 to cuda:%d", entry->line,
                text, MAX_GPUS - 1);
}

static bool read_transfer(struct rules_reader *reader, const struct yaml_entry *entry) {
    struct placement_rule *rule = reader->rule;
    if (!rule->transfers) rule->transfers = calloc(YAML_MAX_KEYS, sizeof *rule->transfers);
    if (!rule->transfers) return fail_memory(reader->error);
    struct transfer_point *transfer = &rule->transfers[rule->transfer_count++];
    transfer->layer = whole_number(entry->key);
    if (transfer->layer < 0) return misplaced(reader, entry, "transfer_map, whose keys are layers' numbers");
    return read_device(reader, entry, &transfer->to);
}

static bool read_argument(struct rules_reader *reader, const struct yaml_entry *entry) {
    if (is_key(entry, "generate_device")) return read_device(reader, entry, &reader->rule->generate);
    if (is_key(entry, "prefill_device")) return read_device(reader, entry, &reader->rule->prefill);
    if (is_key(entry, "transfer_map")) return read_mapping(reader, entry->value, "transfer_map", read_transfer);
    if (among(entry->key, " match replace recursive class kwargs ") || whole_number(entry->key) >= 0)
        return misplaced(reader, entry, "kwargs");
    if (entry->value->type == YAML_SEQUENCE_NODE && entry->value->data.sequence.style == YAML_BLOCK_SEQUENCE_STYLE)
        return fail(reader->error, "line %d: this item is inside \"%.40s\"; if it is a rule, indent it less",
                    yaml_file_line(entry->value), entry->key);
    const char *ending = strrchr(entry->key, '_');
    if (ending && strcmp(ending, "_op") == 0)
        reader->rules->names_kernels = true;
    else if (!among(entry->key, " out_device backend absorb_for_prefill per_layer_prefill_intput_threshold "))
        log_warning("%s: line %d: \"%.40s\" is not a key that kmoe knows, and is ignored", reader->rules->path,
                    entry->line, entry->key);
    return true;
}

static bool read_replace(struct rules_reader *reader, const struct yaml_entry *entry) {
    if (is_key(entry, "kwargs")) return read_mapping(reader, entry->value, "kwargs", read_argument);
    if (!is_key(entry, "class")) return misplaced(reader, entry, "replace, which has class and kwargs");
    const char *text;
    if (!read_text(reader, entry, &text)) return false;
    reader->rules->names_kernels |= strcmp(text, "default") != 0;
    return true;
}

static bool read_match(struct rules_reader *reader, const struct yaml_entry *entry) {
    const char *text;
    if (!is_key(entry, "name") && !is_key(entry, "class"))
        return misplaced(reader, entry, "match, which has name and class");
    if (!read_text(reader, entry, &text)) return false;
    if (is_key(entry, "class")) {
        reader->rule->kinds = modules_of_class(text);
        return true;
    }
    reader->rule->name = name_pattern_compile(text, reader->error);
    if (!reader->rule->name) error_prefix(reader->error, "line %d", entry->line);
    return reader->rule->name;
}

static bool read_recursive(struct rules_reader *reader, const struct yaml_entry *entry) {
    const char *text;
    if (!read_text(reader, entry, &text)) return false;
    reader->rule->recursive = among(text, " true yes on 1 ");
    return reader->rule->recursive || among(text, " false no off 0 ") ||
           fail(reader->error, "line %d: recursive is \"%.40s\"; write True or False", entry->line, text);
}

static bool read_rule(struct rules_reader *reader, const yaml_node_t *node) {
    struct placement_rule *rule = reader->rule = &reader->rules->at[reader->rules->count++];
    *rule = (struct placement_rule){.line = yaml_file_line(node),
                                    .kinds = ~0U,
                                    .recursive = true,
                                    .generate.device = DEVICE_ANY,
                                    .prefill.device = DEVICE_ANY};
    struct yaml_entries entries;
    bool ok = yaml_file_entries(&reader->document, node, "a rule", &entries, reader->error);
    bool matches = false, replaces = false;
    for (const struct yaml_entry *entry = entries.at; ok && entry < entries.at + entries.count; entry++) {
        if (is_key(entry, "match")) {
            ok = read_mapping(reader, entry->value, "match", read_match);
            matches = entry->value->type == YAML_MAPPING_NODE &&
                      entry->value->data.mapping.pairs.top > entry->value->data.mapping.pairs.start;
        } else if (is_key(entry, "replace")) {
            ok = replaces = read_mapping(reader, entry->value, "replace", read_replace);
        } else {
            ok = is_key(entry, "recursive")
                     ? read_recursive(reader, entry)
                     : misplaced(reader, entry, "a rule, which has match, replace and recursive");
        }
    }
    if (ok && !matches)
        return fail(reader->error, "line %d: this rule needs a match, with a name or a class", rule->line);
    return ok && (replaces || fail(reader->error, "line %d: this rule needs a replace", rule->line));
}

static bool read_list(struct rules_reader *reader) {
    const yaml_node_t *root = yaml_document_get_root_node(&reader->document);
    if (!root || yaml_file_is_null(root)) return fail(reader->error, "it has no rules; leave out --rules");
    if (root->type != YAML_SEQUENCE_NODE)
        return fail(reader->error, "line %d: expected a list of rules, each starting with \"- match:\"",
                    yaml_file_line(root));
    const yaml_node_item_t *items = root->data.sequence.items.start;
    ptrdiff_t count = root->data.sequence.items.top - items;
    if (count > MAX_RULES) return fail(reader->error, "it has %td rules, and the most is %d", count, MAX_RULES);
    reader->rules->at = calloc(count + 1, sizeof *reader->rules->at);
    bool ok = reader->rules->at || fail_memory(reader->error);
    for (int i = 0; ok && i < count; i++) ok = read_rule(reader, yaml_document_get_node(&reader->document, items[i]));
    return ok;
}

bool rules_read(struct rules *rules, const char *path, struct error *error) {
    *rules = (struct rules){.path = path};
    struct rules_reader reader = {.rules = rules, .error = error};
    if (!yaml_file_load(path, &reader.document, error)) return false;
    bool ok = read_list(&reader);
    yaml_document_delete(&reader.document);
    return ok;
}

void rules_free(struct rules *rules) {
    for (int i = 0; i < rules->count; i++) {
        name_pattern_free(rules->at[i].name);
        free(rules->at[i].transfers);
    }
    free(rules->at);
    *rules = (struct rules){0};
}
