/* Models from the Hugging Face hub, kept in the cache that huggingface_hub uses. */
#pragma once

#include "client/cli/hub/name.h"
#include "client/cli/places.h"

struct pull_options {
    char *revision;
    int jobs, retries;
};

/* The rows for a `struct pull_options` at this offset. */
#define PULL_OPTIONS(base)                                                                                             \
    {"revision", OPTION_TEXT, (base) + offsetof(struct pull_options, revision), "REV",                                 \
     .help = "A branch, tag or commit of the repository (default: main)"},                                             \
        {"jobs",                                                                                                       \
         OPTION_INT,                                                                                                   \
         (base) + offsetof(struct pull_options, jobs),                                                                 \
         "N",                                                                                                          \
         .help = "Files to download at once",                                                                          \
         .fallback = "4",                                                                                              \
         .least = 1,                                                                                                   \
         .most = MOST_JOBS},                                                                                           \
    {                                                                                                                  \
        "retries", OPTION_INT, (base) + offsetof(struct pull_options, retries), "N",                                   \
            .help = "Give up on a download after so many more tries that bring nothing", .fallback = "10",             \
            .most = 100000                                                                                             \
    }

enum { MOST_JOBS = 32 };

struct path hub_cache_folder(void);

/* Whether the cache holds the whole model, and its path for kmoed. It uses no network. */
bool hub_find(const struct hub_name *name, struct path *model, struct error *error);

/* Downloads what the cache lacks. It gives up soon after `interrupted` is true, which any thread may ask. */
bool hub_pull(const struct hub_name *name, const struct pull_options *options, bool (*interrupted)(void),
              struct path *model, struct error *error);

/* Whether a path lies in some cache's copy of this repository, and is of this quantisation if one is named. */
bool hub_path_is_of(const struct hub_name *name, const char *path);
