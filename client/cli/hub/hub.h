/* Models from the Hugging Face hub, kept in the cache that huggingface_hub uses. */
#pragma once

#include "client/cli/hub/name.h"
#include "client/cli/places.h"

struct pull_options {
    char *revision;
    int jobs, retries;
    bool force;
    char *const *daemon_flags; /* for kmoe run: what kmoed will be started with, up to a NULL. Otherwise NULL */
};

/* The rows for a `struct pull_options` at this offset. */
#define PULL_OPTIONS(base)                                                                                             \
    {"revision", OPTION_TEXT, (base) + offsetof(struct pull_options, revision), "REV",                                 \
     .help = "A branch, tag or commit of the repository (default: main)"},                                             \
        {"force", OPTION_FLAG, (base) + offsetof(struct pull_options, force),                                          \
         .help = "Download a model even if kmoed could not run it here"},                                              \
        {"jobs",                                                                                                       \
         OPTION_INT,                                                                                                   \
         (base) + offsetof(struct pull_options, jobs),                                                                 \
         "N",                                                                                                          \
         .help = "Connections to download over at once",                                                               \
         .fallback = "4",                                                                                              \
         .min = 1,                                                                                                     \
         .max = MAX_JOBS},                                                                                             \
    {                                                                                                                  \
        "retries", OPTION_INT, (base) + offsetof(struct pull_options, retries), "N",                                   \
            .help = "Give up on a download after so many more tries that bring nothing", .fallback = "10",             \
            .max = 100000                                                                                              \
    }

enum { MAX_JOBS = 32 };

struct path hub_cache_folder(void);

enum cached {
    CACHED_NOT,
    CACHED_SIMILAR, /* a GGUF whose name only contains the quantisation, as UD-Q4_K_M does Q4_K_M */
    CACHED_WHOLE,
};

/* Whether a cache holds the whole model, and its path for kmoed. It uses no network. */
enum cached hub_find(const char *cache, const struct hub_name *name, struct path *model, struct error *error);

/* Downloads what the cache lacks. It gives up soon after `interrupted` is true, which any thread may ask. */
bool hub_pull(const struct hub_name *name, const struct pull_options *options, bool (*interrupted)(void),
              struct path *model, struct error *error);

/* Whether kmoed may read the file at this path within a Hugging Face checkpoint. */
bool hub_is_checkpoint_file(const char *path);
