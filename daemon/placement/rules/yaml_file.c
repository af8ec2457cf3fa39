/* Loads a YAML file within limits, and explains libyaml's complaints. */
#include "daemon/placement/rules/yaml_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "proto/support/size.h"

enum { MAX_MERGES = 64 };

struct file_text {
    unsigned char *bytes;
    size_t size;
};

static bool read_text(const char *path, struct file_text *text, struct error *error) {
    FILE *file = fopen(path, "re");
    if (!file) return fail(error, "cannot read it: %s", strerror(errno));
    text->size = fread(text->bytes, 1, YAML_MAX_BYTES + 1, file);
    bool ok = !ferror(file) || fail(error, "cannot read it: %s", strerror(errno));
    fclose(file);
    return ok && (text->size <= YAML_MAX_BYTES || fail(error, "it is over %s", size_format(YAML_MAX_BYTES).text));
}

/* Text that is copied from a web page often has no-break spaces. */
static void plain_spaces(struct file_text *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++) {
        bool no_break = i + 1 < text->size && text->bytes[i] == 0xC2 && text->bytes[i + 1] == 0xA0;
        text->bytes[kept++] = no_break ? ' ' : text->bytes[i];
        i += no_break;
    }
    text->size = kept;
}

/* The first character of a line, from 0, that is not a space. */
static int first_sign(struct file_text text, size_t line) {
    size_t i = 0;
    for (; i < text.size && (line || text.bytes[i] == ' '); i++) line -= text.bytes[i] == '\n';
    return i < text.size ? text.bytes[i] : EOF;
}

static const char *remedy(const char *problem, int first) {
    if (first == '\t') return "indent with spaces, not tabs";
    if (first == '`') return "remove the ``` lines around the text";
    if (strstr(problem, "escape")) return "between double quotes, write each backslash twice";
    if (strstr(problem, "alias") || strstr(problem, "alphabetic") || strstr(problem, "cannot start any token"))
        return "put a value that starts with a sign in quotes";
    if (strstr(problem, "end of stream")) return "close the quotes";
    return "check that it is indented as far as the like lines above it, and that quotes are closed";
}

static bool complain(const yaml_parser_t *parser, struct file_text text, struct error *error) {
    if (parser->error == YAML_MEMORY_ERROR) return fail_memory(error);
    if (parser->error == YAML_READER_ERROR) {
        int line = 1;
        for (size_t i = 0; i < parser->problem_offset && i < text.size; i++) line += text.bytes[i] == '\n';
        return fail(error, "line %d: %s; save the file as UTF-8 text", line, parser->problem);
    }
    /* A quote that is left open, or a key with no colon, is noticed only on a later line. */
    size_t line = parser->problem_mark.line;
    if (parser->error == YAML_SCANNER_ERROR && parser->context &&
        (strstr(parser->problem, "end of stream") || strstr(parser->context, "simple key")))
        line = parser->context_mark.line;
    return fail(error, "line %zu: %s; %s", line + 1, parser->problem, remedy(parser->problem, first_sign(text, line)));
}

/* libyaml takes time that grows with the square of the depth, and loads only the first document. */
static bool check_outline(yaml_parser_t *parser, struct file_text text, struct error *error) {
    for (int depth = 0, documents = 0;;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event)) return complain(parser, text, error);
        yaml_event_type_t type = event.type;
        size_t line = event.start_mark.line + 1;
        bool content = type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT ||
                       (type == YAML_SCALAR_EVENT && event.data.scalar.length);
        yaml_event_delete(&event);
        if (type == YAML_STREAM_END_EVENT) return true;
        documents += type == YAML_DOCUMENT_START_EVENT;
        depth += type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT;
        depth -= type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT;
        if (documents > 1 && content)
            return fail(error, "line %zu: a second document starts here; remove the \"---\" before it", line);
        if (depth > YAML_MAX_DEPTH) return fail(error, "line %zu: it nests over %d deep", line, YAML_MAX_DEPTH);
    }
}

/* With no `document`, it only checks. */
static bool parse(struct file_text text, yaml_document_t *document, struct error *error) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) return fail_memory(error);
    yaml_parser_set_input_string(&parser, text.bytes, text.size);
    bool ok = document ? yaml_parser_load(&parser, document) || complain(&parser, text, error)
                       : check_outline(&parser, text, error);
    yaml_parser_delete(&parser);
    return ok;
}

bool yaml_file_load(const char *path, yaml_document_t *document, struct error *error) {
    struct file_text text = {.bytes = malloc(YAML_MAX_BYTES + 1)};
    if (!text.bytes) return fail_memory(error);
    bool ok = read_text(path, &text, error);
    if (ok) plain_spaces(&text);
    ok = ok && parse(text, NULL, error) && parse(text, document, error);
    free(text.bytes);
    return ok;
}

bool yaml_file_is_null(const yaml_node_t *node) {
    const char *text = yaml_file_text(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

/* The mappings whose keys make up one: itself, and then those that it merges, strongest first. */
struct merged_mappings {
    int count;
    const yaml_node_t *at[MAX_MERGES];
};

static bool add_merged(yaml_document_t *document, const yaml_node_t *node, struct merged_mappings *sources, int place,
                       struct error *error) {
    bool list = node->type == YAML_SEQUENCE_NODE;
    int count = list ? (int)(node->data.sequence.items.top - node->data.sequence.items.start) : 1;
    if (count > MAX_MERGES - sources->count)
        return fail(error, "line %d: \"<<\" merges over %d mappings, or one into itself", yaml_file_line(node),
                    MAX_MERGES - 1);
    for (int i = sources->count - 1; i >= place; i--) sources->at[i + count] = sources->at[i];
    sources->count += count;
    for (int i = 0; i < count; i++)
        sources->at[place + i] = list ? yaml_document_get_node(document, node->data.sequence.items.start[i]) : node;
    return true;
}

/* Entries from `own` on are of the same mapping, where a key may stand only once. */
static bool add_entry(struct yaml_entries *entries, int own, struct yaml_entry entry, struct error *error) {
    for (int i = 0; i < entries->count; i++) {
        if (strcmp(entries->at[i].key, entry.key) != 0) continue;
        return i < own ||
               fail(error, "line %d: \"%.40s\" is already on line %d; remove one, or start a new item with \"- \"",
                    entry.line, entry.key, entries->at[i].line);
    }
    if (entries->count == YAML_MAX_KEYS) return fail(error, "line %d: over %d keys", entry.line, YAML_MAX_KEYS);
    entries->at[entries->count++] = entry;
    return true;
}

bool yaml_file_entries(yaml_document_t *document, const yaml_node_t *node, const char *what,
                       struct yaml_entries *entries, struct error *error) {
    entries->count = 0;
    struct merged_mappings sources = {!yaml_file_is_null(node), {node}};
    for (int s = 0; s < sources.count; s++) {
        const yaml_node_t *source = sources.at[s];
        if (source->type != YAML_MAPPING_NODE)
            return fail(error,
                        "line %d: %s must be \"key: value\" lines; check the indentation, and the space after \":\"",
                        yaml_file_line(source), what);
        int own = entries->count;
        for (yaml_node_pair_t *pair = source->data.mapping.pairs.start; pair < source->data.mapping.pairs.top; pair++) {
            const yaml_node_t *key = yaml_document_get_node(document, pair->key);
            struct yaml_entry entry = {yaml_file_text(key), yaml_file_line(key),
                                       yaml_document_get_node(document, pair->value)};
            if (!entry.key) return fail(error, "line %d: a key of %s must be plain text", entry.line, what);
            bool ok = strcmp(entry.key, "<<") == 0 ? add_merged(document, entry.value, &sources, s + 1, error)
                                                   : add_entry(entries, own, entry, error);
            if (!ok) return false;
        }
    }
    return true;
}
