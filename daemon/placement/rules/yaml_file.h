/* A YAML file that a person wrote, as libyaml's tree, with every mistake named by its line. */
#pragma once

#include <yaml.h>

#include "proto/support/error.h"

/* Past these, a file is refused. */
enum { YAML_MAX_BYTES = 1 << 20, YAML_MAX_DEPTH = 32, YAML_MAX_KEYS = 256 };

/* After success, the caller calls yaml_document_delete. Messages here and below leave the path to the caller. */
bool yaml_file_load(const char *path, yaml_document_t *document, struct error *error);

struct yaml_entry {
    const char *key;
    int line;
    const yaml_node_t *value;
};

struct yaml_entries {
    int count;
    struct yaml_entry at[YAML_MAX_KEYS];
};

/* A mapping's keys, with those that `<<` merges in; none for a null. `what` names the node in messages. */
bool yaml_file_entries(yaml_document_t *document, const yaml_node_t *node, const char *what,
                       struct yaml_entries *entries, struct error *error);

/* NULL if the node is not a scalar. */
static inline const char *yaml_file_text(const yaml_node_t *node) {
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static inline int yaml_file_line(const yaml_node_t *node) {
    return (int)node->start_mark.line + 1;
}

bool yaml_file_is_null(const yaml_node_t *node);
