/* Handing the store to systemd, and getting it back. */
#include "daemon/store/fd_store.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/store/file_sample.h"
#include "kernels/formats/panel.h"
#include "proto/support/log.h"

/* Raise the number when the record changes, or the loader does something else to any weight. A change to a type's
 * panels shows by itself, and test_store_layout.py fails on any other. */
#define MAGIC "kmoe store 1"

static const char *const NAMES[KEPT_FILES] = {"weights", "kv-pool", "kv-tier"};

enum { RELEASE_MICROSECONDS = 2 * 1000 * 1000 };

int64_t fd_store_record_bytes(int64_t expert_slots) {
    return expert_slots * (int64_t)sizeof(uint64_t) + (int64_t)sizeof(struct store_record);
}

static bool read_record(struct inheritance *inheritance) {
    struct store_record *record = &inheritance->record;
    struct stat status;
    if (fstat(inheritance->descriptor, &status) != 0 ||
        pread(inheritance->descriptor, record, sizeof *record, status.st_size - (off_t)sizeof *record) !=
            sizeof *record ||
        memcmp(record->magic, MAGIC, sizeof MAGIC) != 0 || record->expert_slots < 0 ||
        record->expert_slots > status.st_size / 8 ||
        record->weight_bytes != status.st_size - fd_store_record_bytes(record->expert_slots))
        return false;
    int64_t bytes = record->expert_slots * (int64_t)sizeof(uint64_t);
    inheritance->expert_counts = malloc(bytes + 1);
    return inheritance->expert_counts &&
           pread(inheritance->descriptor, inheritance->expert_counts, bytes, record->weight_bytes) == bytes;
}

bool fd_store_exists(void) {
    return getenv("NOTIFY_SOCKET");
}

int fd_store_add(enum kept_file file, int descriptor) {
    char notice[64];
    snprintf(notice, sizeof notice, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", NAMES[file]);
    return (int)-min64(sd_pid_notify_with_fds(0, 0, notice, &descriptor, 1), 0);
}

void fd_store_remove(enum kept_file file) {
    sd_notifyf(0, "FDSTOREREMOVE=1\nFDNAME=%s", NAMES[file]);
    sd_notify_barrier(0, RELEASE_MICROSECONDS);
}

void fd_store_inherit(struct inheritance *inheritance, int descriptors[KEPT_FILES]) {
    char **names = NULL;
    *inheritance = (struct inheritance){.descriptor = -1};
    for (int i = 0, count = sd_listen_fds_with_names(0, &names); i < count; i++) {
        int file = 0;
        while (file < KEPT_FILES && strcmp(names[i], NAMES[file]) != 0) file++;
        int *own = file == KEPT_WEIGHTS ? &inheritance->descriptor : &descriptors[file];
        if (file < KEPT_FILES && *own < 0)
            *own = SD_LISTEN_FDS_START + i;
        else
            close(SD_LISTEN_FDS_START + i);
        free(names[i]);
    }
    free(names);
    if (inheritance->descriptor >= 0 && !read_record(inheritance))
        fd_store_release(inheritance, "another version of kmoe laid them out");
}

void fd_store_close(struct inheritance *inheritance) {
    if (inheritance->descriptor >= 0) close(inheritance->descriptor);
    free(inheritance->expert_counts);
    *inheritance = (struct inheritance){.descriptor = -1};
}

/* This process closes it last, so the memory is free when that call returns. */
void fd_store_release(struct inheritance *inheritance, const char *reason) {
    if (inheritance->descriptor < 0) return;
    log_info("the weights that systemd kept are released, as %s", reason);
    fd_store_remove(KEPT_WEIGHTS);
    fd_store_close(inheritance);
}

#define DIGEST(digest, ...) XXH3_64bits_withSeed((int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}), digest)

/* The time of a file's last change of status also shows a write that has put its other time back. */
uint64_t fd_store_digest_files(const struct checkpoint *checkpoint) {
    uint64_t digest = 0;
    for (int i = 0; i < checkpoint->file_count; i++) {
        const struct checkpoint_file *file = &checkpoint->files[i];
        digest = DIGEST(digest, file->size, file->modified, (int64_t)file->inode, file->changed / 1000000000,
                        file->changed % 1000000000);
        digest = file_sample_if_needed(checkpoint, i, digest);
    }
    return digest;
}

/* What this version makes of some fixed bytes. */
static uint64_t digest_panels(enum weight_type type, uint64_t digest) {
    enum { COLS = 256, MAX_BYTES = PANEL_ROWS * COLS * 4 };
    uint8_t rows[MAX_BYTES];
    _Alignas(PANEL_ALIGNMENT) uint8_t panel[MAX_BYTES] = {0};
    for (uint32_t i = 0; i < MAX_BYTES; i++) rows[i] = (uint8_t)(i * 2654435761U >> 13);
    panel_repack(type, rows, format_row_bytes(type, COLS), PANEL_ROWS, COLS, panel);
    return XXH3_64bits_withSeed(panel, sizeof panel, digest);
}

static uint64_t digest_matrix(const struct plan *plan, const struct weight *weight, int64_t matrix, uint64_t digest) {
    const struct source *source = &weight->sources[matrix];
    const struct piece *pieces = plan_pieces(plan, weight, matrix);
    if (pieces->device != DEVICE_HOST || plan_holder(plan, weight, matrix) != HOLDER_STORE) return digest;
    digest = DIGEST(digest, weight->type, source->file, source->offset, source->type, source->transposed,
                    source->alternating, source->second, source->scales.offset, source->scales.block_rows,
                    source->scales.block_cols);
    if (source->global.type || source->integers.zeros.offset || source->integers.g_idx.offset)
        digest = DIGEST(digest, source->global.offset, source->global.divides, source->integers.zeros_less_one,
                        source->integers.act_order, source->integers.row_g_idx.offset);
    for (const struct piece *piece = pieces; piece < pieces + plan->shards; piece++)
        digest = DIGEST(digest, piece->first_row, piece->rows, piece->first_col, piece->cols, piece->offset);
    return digest;
}

uint64_t fd_store_digest_placement(const struct description *d, const struct plan *plan) {
    uint64_t digest = 0;
    bool seen[TYPE_ID_LIMIT] = {false};
    for (int s = 0; s < plan->shards; s++)
        digest = DIGEST(digest, plan->shard[s].node, plan->shard[s].offset, plan->shard[s].size);
    for (const struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        if (!seen[weight->type]) digest = digest_panels(weight->type, digest);
        seen[weight->type] = true;
        for (int64_t matrix = 0; matrix < weight->count; matrix++) digest = digest_matrix(plan, weight, matrix, digest);
    }
    return digest;
}

void fd_store_hand_over(const struct store *store, struct store_record record, const uint64_t *expert_counts) {
    if (!fd_store_exists()) return;
    int64_t bytes = record.expert_slots * (int64_t)sizeof *expert_counts;
    memcpy(record.magic, MAGIC, sizeof MAGIC);
    record.weight_bytes = store->size;
    record.huge = store_is_huge(store);
    bool written = (!bytes || pwrite(store->descriptor, expert_counts, bytes, store->size) == bytes) &&
                   pwrite(store->descriptor, &record, sizeof record, store->size + bytes) == sizeof record;
    int cause = written ? fd_store_add(KEPT_WEIGHTS, store->descriptor) : errno;
    if (cause)
        log_warning("cannot hand the weights to systemd (%s), so a restart will load them again", strerror(cause));
}
