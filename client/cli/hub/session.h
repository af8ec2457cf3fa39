/* What the parts of one pull share. */
#pragma once

#include <stdatomic.h>

#include "client/cli/hub/hub.h"
#include "client/text/span.h"

struct hub_file {
    char *path;    /* in the repository; safe */
    char hash[65]; /* SHA-256 for a large file, and otherwise git's SHA-1. "" if the listing is the cache's */
    int64_t size;
    bool wanted;
};

struct hub {
    const struct hub_name *name;
    const struct pull_options *options;
    bool (*interrupted)(void);
    struct path cache;
    char endpoint[512]; /* without a final slash */
    char token[2048];   /* "" for none */
    double stall_seconds;
    int listing_retries;
    char commit[41];
    bool inexact; /* the chosen GGUF only resembles the name, so a fuller listing may hold a better match */
    bool no_such_revision;
    const struct hub_file *first; /* of a GGUF model, the part to give kmoed */
    const struct hub_file *mtp;   /* likewise of its drafter, where that is a file of its own; or NULL */
    struct array files;           /* of struct hub_file, sorted by path */
    atomic_bool reached;          /* the hub has answered */
    atomic_bool token_refused;    /* so requests go without it */
    atomic_bool failed;           /* one download has, so the others stop */
};

static inline struct hub_file *hub_file_at(const struct hub *hub, size_t index) {
    return (struct hub_file *)hub->files.items + index;
}

static inline bool hub_gives_up(const struct hub *hub) {
    return hub->failed || hub->interrupted();
}

/* settings.c */

bool settings_offline(void);
bool settings_without_symlinks(void);
/* The endpoint, the token and the patience, from the environment. */
bool hub_settings_read(struct hub *hub, struct error *error);

/* listing.c: each fills `commit` and `files`. */

bool listing_fetch(struct hub *hub, struct error *error);
bool listing_from_cache(struct hub *hub, struct error *error);
struct hub_file *listing_find(const struct hub *hub, const char *path);
void listing_free(struct hub *hub);

/* cache.c */

struct path cache_blob(const struct hub *hub, const struct hub_file *file, const char *suffix);
struct path cache_lock(const struct hub *hub, const struct hub_file *file);
/* The snapshot's folder, or with a `path`, that file in it. */
struct path cache_snapshot(const struct hub *hub, const char *path);
bool cache_prepare(const struct hub *hub, struct error *error);
bool cache_has(const struct hub *hub, const struct hub_file *file);
/* Where a file that the cache has is: its blob, or on a file system without links, in the snapshot. */
struct path cache_whole_file(const struct hub *hub, const struct hub_file *file);
bool cache_link(const struct hub *hub, const struct hub_file *file, struct error *error);
bool cache_read_ref(struct hub *hub);
bool cache_write_ref(const struct hub *hub, struct error *error);
/* Files that the commit is known to lack. */
void cache_note_absent(const struct hub *hub, const char *path);
bool cache_knows_absent(const struct hub *hub, const char *path);

/* choose_folder.c and choose_gguf.c mark the wanted files. */

#define SHARD_INDEX "model.safetensors.index.json"

bool folder_is_offered(const struct hub *hub);
/* The index, if the choice depends on it. It must then be in the snapshot before choose_folder. */
struct hub_file *folder_index(const struct hub *hub);
bool choose_folder(struct hub *hub, struct error *error);
/* Whether its only weights are pytorch_model.bin, which kmoed reads for a drafter. config.json must then be in the
 * snapshot before choose_pickles. */
bool pickles_are_offered(const struct hub *hub);
bool choose_pickles(struct hub *hub, struct error *error);
bool choose_gguf(struct hub *hub, struct error *error);
/* After choose_gguf: adds the MTP file or other drafter that suits the model best, if there is one. The second takes it
 * away again. */
void choose_mtp(struct hub *hub);
void forgo_mtp(struct hub *hub);

/* For STEM-00002-of-00003.EXTENSION; any other name is part 1 of 1. */
struct file_part {
    int stem_length, number, count;
    bool split;
};
struct file_part part_of(const char *path);
/* Marks all parts of the file that `path` is one of, and gives the first. NULL if one is absent. */
struct hub_file *choose_parts(struct hub *hub, const char *path, struct error *error);

/* header.c */

static inline bool hub_file_is_weights(const struct hub_file *file) {
    return has_suffix(file->path, ".gguf") || has_suffix(file->path, ".safetensors");
}

/* What is first fetched of a file of weights. It holds most headers but those with a vocabulary. */
enum { FIRST_HEADER_BYTES = 512 << 10 };

/* Reads the start of a file of weights into `bytes`, and gives the length of its header. If that is more than
 * bytes->count, the file ends too soon, and the length is only a lower bound. -1 if it is no valid header. */
int64_t header_read(int descriptor, const struct hub_file *file, struct array *bytes);
/* In a stand-in for the file, makes up valid values for the tensors that a plan reads. False sets errno. */
bool header_write_tables(int descriptor, const struct hub_file *file, struct span header);

/* check.c. Once the headers and the small files are in the cache: whether kmoed could run the model here. It
 * forgoes an MTP file that kmoed would not use, and with `only_mtp` does only that. */
bool check_model(struct hub *hub, bool only_mtp, struct error *error);

/* blob.c and downloads.c */

/* What the threads of one round of downloads share. */
struct transfers {
    bool headers_only;         /* of large files of weights */
    atomic_bool header_failed; /* one could not be fetched, so the rest are not tried */
    atomic_int spare_jobs;     /* connections that no file is using */
    _Atomic int64_t done;      /* bytes of the wanted files that are on the disk */
    atomic_int checking;       /* files whose earlier part is being hashed */
    atomic_int kept_waiting;   /* files that another program has locked */
};

#define PARTIAL ".incomplete"

/* The bytes that an earlier try left, and that `done` starts with. */
int64_t blob_resumable(const struct hub *hub, const struct hub_file *file);
bool blob_download(struct hub *hub, const struct hub_file *file, int64_t counted, struct transfers *transfers,
                   struct error *error);

/* Brings the wanted files into the snapshot. Unless it is `quiet`, it says how much that is. */
bool download_wanted(struct hub *hub, bool quiet, struct error *error);
