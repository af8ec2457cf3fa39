/* The records of a folder by key and in LRU order. One that there is no memory for is left out. */
#include "daemon/engine/kv_cache/disk/record_index.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels/arithmetic.h"

struct indexed_record {
    struct disk_key key; /* first, for compare_keys */
    int64_t bytes, used;
    bool changed, forgotten, unlisted;
    TAILQ_ENTRY(indexed_record) use_link, change_link;
};

static int compare_keys(const void *a, const void *b) {
    return memcmp(a, b, sizeof(struct disk_key));
}

void record_index_init(struct record_index *index) {
    *index = (struct record_index){.lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&index->by_use);
    TAILQ_INIT(&index->changed);
}

void record_index_free(struct record_index *index) {
    tdestroy(index->tree, free);
}

static struct indexed_record *find(struct record_index *index, const struct disk_key *key) {
    struct indexed_record **node = tfind(key, &index->tree, compare_keys);
    return node ? *node : NULL;
}

static struct indexed_record *find_present(struct record_index *index, const struct disk_key *key) {
    struct indexed_record *record = find(index, key);
    return record && !record->forgotten ? record : NULL;
}

static void set_changed(struct record_index *index, struct indexed_record *record, bool changed) {
    if (record->changed) TAILQ_REMOVE(&index->changed, record, change_link);
    if (changed && record->forgotten) TAILQ_INSERT_HEAD(&index->changed, record, change_link);
    if (changed && !record->forgotten) TAILQ_INSERT_TAIL(&index->changed, record, change_link);
    record->changed = changed;
}

static void drop(struct record_index *index, struct indexed_record *record) {
    set_changed(index, record, false);
    TAILQ_REMOVE(&index->by_use, record, use_link);
    tdelete(record, &index->tree, compare_keys);
    index->records--;
    index->bytes -= record->bytes;
    free(record);
}

/* Another daemon's uses are heard of late, and out of order. */
static void use(struct record_index *index, struct indexed_record *record, int64_t when) {
    TAILQ_REMOVE(&index->by_use, record, use_link);
    struct indexed_record *before = TAILQ_LAST(&index->by_use, record_list);
    while (before && before->used > when) before = TAILQ_PREV(before, record_list, use_link);
    if (before)
        TAILQ_INSERT_AFTER(&index->by_use, before, record, use_link);
    else
        TAILQ_INSERT_HEAD(&index->by_use, record, use_link);
    record->used = when;
    index->latest_use = max64(index->latest_use, when);
}

static int64_t next_use(const struct record_index *index) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return max64(now.tv_sec * 1000000000 + now.tv_nsec, index->latest_use + 1);
}

static struct indexed_record *put(struct record_index *index, const struct record_file *file) {
    struct indexed_record *record = find(index, &file->key);
    if (!record) {
        if (!(record = malloc(sizeof *record))) return NULL;
        *record = (struct indexed_record){file->key, .used = -1};
        if (!tsearch(record, &index->tree, compare_keys)) {
            free(record);
            return NULL;
        }
        TAILQ_INSERT_TAIL(&index->by_use, record, use_link);
        index->records++;
    }
    index->bytes += file->bytes - record->bytes;
    record->bytes = file->bytes;
    record->unlisted = false;
    if (file->used > record->used) use(index, record, file->used);
    return record;
}

bool record_index_has(struct record_index *index, const struct disk_key *key) {
    pthread_mutex_lock(&index->lock);
    bool found = find_present(index, key);
    pthread_mutex_unlock(&index->lock);
    return found;
}

static bool change(struct record_index *index, const struct disk_key *key, bool forgotten) {
    pthread_mutex_lock(&index->lock);
    struct indexed_record *record = find_present(index, key);
    if (record) {
        record->forgotten = forgotten;
        if (!forgotten) use(index, record, next_use(index));
        set_changed(index, record, true);
    }
    pthread_mutex_unlock(&index->lock);
    return record;
}

bool record_index_touch(struct record_index *index, const struct disk_key *key) {
    return change(index, key, false);
}

bool record_index_forget(struct record_index *index, const struct disk_key *key) {
    return change(index, key, true);
}

void record_index_add(struct record_index *index, struct record_file *file) {
    pthread_mutex_lock(&index->lock);
    file->used = next_use(index);
    struct indexed_record *record = put(index, file);
    if (record) {
        record->forgotten = false;
        set_changed(index, record, false);
    }
    pthread_mutex_unlock(&index->lock);
}

void record_index_note(struct record_index *index, const struct record_file *file) {
    pthread_mutex_lock(&index->lock);
    struct indexed_record *record;
    if (file->bytes >= 0)
        put(index, file);
    else if ((record = find(index, &file->key)))
        drop(index, record);
    pthread_mutex_unlock(&index->lock);
}

static int compare_uses(const void *a, const void *b) {
    int64_t first = ((const struct record_file *)a)->used, second = ((const struct record_file *)b)->used;
    return (first > second) - (first < second);
}

void record_index_replace(struct record_index *index, struct record_file *files, size_t count) {
    if (count) qsort(files, count, sizeof *files, compare_uses);
    pthread_mutex_lock(&index->lock);
    struct indexed_record *record, *next;
    TAILQ_FOREACH(record, &index->by_use, use_link) record->unlisted = true;
    for (size_t i = 0; i < count; i++) put(index, &files[i]);
    for (record = TAILQ_FIRST(&index->by_use); record; record = next) {
        next = TAILQ_NEXT(record, use_link);
        if (record->unlisted) drop(index, record);
    }
    pthread_mutex_unlock(&index->lock);
}

bool record_index_has_changes(struct record_index *index) {
    pthread_mutex_lock(&index->lock);
    bool found = !TAILQ_EMPTY(&index->changed);
    pthread_mutex_unlock(&index->lock);
    return found;
}

bool record_index_take_change(struct record_index *index, bool with_uses, struct record_file *file) {
    pthread_mutex_lock(&index->lock);
    struct indexed_record *record = TAILQ_FIRST(&index->changed);
    bool found = record && (with_uses || record->forgotten);
    if (found) {
        *file = (struct record_file){record->key, .bytes = record->forgotten ? -1 : record->bytes, record->used};
        set_changed(index, record, false);
        if (record->forgotten) drop(index, record);
    }
    pthread_mutex_unlock(&index->lock);
    return found;
}

bool record_index_evict(struct record_index *index, int64_t max_bytes, struct disk_key *key) {
    pthread_mutex_lock(&index->lock);
    struct indexed_record *record = TAILQ_FIRST(&index->by_use);
    bool evicts = record && index->bytes > max_bytes;
    if (evicts) {
        *key = record->key;
        drop(index, record);
    }
    pthread_mutex_unlock(&index->lock);
    return evicts;
}

int64_t record_index_bytes(struct record_index *index, int64_t *records) {
    pthread_mutex_lock(&index->lock);
    int64_t bytes = index->bytes;
    if (records) *records = index->records;
    pthread_mutex_unlock(&index->lock);
    return bytes;
}
