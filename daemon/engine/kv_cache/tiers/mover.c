/* A save goes from the pool to a slot of the RAM tier, and from there to the disk. A load goes from a slot to the pool.
 * Where only the disk has the record, or is to get it, a buffer stands in for the slot. */
#include "daemon/engine/kv_cache/tiers/mover.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* For each direction; one record may be larger. */
enum { MAX_BUFFERS = 32, MAX_BUFFER_BYTES = 128 << 20 };
/* A new buffer's page faults cost more than reading into it, so a restore uses a few again and again. */
enum { MAX_READ_BUFFER_BYTES = 24 << 20 };

TAILQ_HEAD(move_list, record_move);

/* The moves to the disk, or those from it. */
struct disk_lane {
    struct move_list waiting; /* for a buffer */
    struct move_list on_disk;
    int buffers;
    int64_t buffer_bytes;
};

struct mover {
    struct pool_access pool;
    struct disk_tier *disk;
    pthread_t thread;
    sem_t work; /* the disk's thread posts it under that tier's lock, so it cannot be a condition of this one */

    pthread_mutex_t lock; /* guards what follows, and the groups */
    pthread_cond_t progress;
    struct ram_tier *ram;
    struct move_list copies; /* to or from the pool, in order */
    struct disk_lane writes, reads;
    int *unread[RECORD_KINDS];  /* [places]: the saves that have yet to read each */
    void *spares[RECORD_KINDS]; /* buffers, each of which starts with the next one's address */
    int moves;
    bool stopping;
    void (*wake)(void *context);
    void *wake_context;
    struct mover_counters counters;
};

int64_t mover_stored_bytes(int64_t record_bytes) {
    return record_bytes ? round_up(record_bytes + (int64_t)sizeof(int32_t), getpagesize()) : 0;
}

static int64_t stored_bytes(const struct mover *mover, const struct record_move *move) {
    return mover_stored_bytes(mover->pool.record_bytes[move->record.kind]);
}

static struct kv_identity key_of(enum record_kind kind, const struct kv_identity *identity) {
    struct kv_identity key = *identity;
    key.bytes[sizeof key.bytes - 1] ^= kind;
    return key;
}

static struct disk_key disk_key_of(enum record_kind kind, const struct kv_identity *identity) {
    struct disk_key key;
    _Static_assert(sizeof key == sizeof *identity, "a record has one key in both tiers");
    memcpy(key.bytes, key_of(kind, identity).bytes, sizeof key);
    return key;
}

static struct ram_slot *find_slot(const struct mover *mover, enum record_kind kind,
                                  const struct kv_identity *identity) {
    struct kv_identity key = key_of(kind, identity);
    return ram_tier_find(mover->ram, &key);
}

static char *bytes_of(const struct mover *mover, const struct record_move *move) {
    return move->slot ? ram_tier_bytes(mover->ram, move->slot) : move->buffer;
}

static struct disk_lane *lane_of(struct mover *mover, const struct record_move *move) {
    return move->loads ? &mover->reads : &mover->writes;
}

static void enqueue(struct move_list *list, struct record_move *move) {
    if (move->urgent)
        TAILQ_INSERT_HEAD(list, move, link);
    else
        TAILQ_INSERT_TAIL(list, move, link);
}

static void begin(struct mover *mover, struct record_move *move, struct move_group *group) {
    move->group = group;
    move->urgent = group && group->urgent;
    if (group) group->pending++;
    mover->moves++;
    enqueue(move->slot ? &mover->copies : &lane_of(mover, move)->waiting, move);
    sem_post(&mover->work);
}

/* The move has no more need of its place in the pool. */
static void leave_pool(struct mover *mover, struct record_move *move) {
    if (!move->loads) mover->unread[move->record.kind][move->record.place]--;
    if (move->group && !--move->group->pending && mover->wake) mover->wake(mover->wake_context);
    pthread_cond_broadcast(&mover->progress);
}

static void end(struct mover *mover, struct record_move *move) {
    if (move->slot) ram_tier_unpin(mover->ram, move->slot);
    if (move->buffer) {
        lane_of(mover, move)->buffers--;
        lane_of(mover, move)->buffer_bytes -= stored_bytes(mover, move);
        *(void **)move->buffer = mover->spares[move->record.kind];
        mover->spares[move->record.kind] = move->buffer;
    }
    mover->moves--;
    pthread_cond_broadcast(&mover->progress);
    if (!move->loads) free(move);
}

static void end_in_pool(struct mover *mover, struct record_move *move) {
    leave_pool(mover, move);
    end(mover, move);
}

static void send_to_disk(struct mover *mover, struct record_move *move) {
    move->part = (struct iovec){bytes_of(mover, move), stored_bytes(mover, move)};
    move->transfer = (struct disk_transfer){
        .key = disk_key_of(move->record.kind, &move->record.identity), .parts = &move->part, .part_count = 1};
    TAILQ_INSERT_TAIL(&lane_of(mover, move)->on_disk, move, link);
    (move->loads ? disk_tier_read : disk_tier_write)(mover->disk, &move->transfer);
}

static void collect_transfers(struct mover *mover, struct disk_lane *lane) {
    for (struct record_move *move; (move = TAILQ_FIRST(&lane->on_disk)) && move->transfer.state != DISK_PENDING;) {
        TAILQ_REMOVE(&lane->on_disk, move, link);
        if (!move->loads)
            end(mover, move);
        else if (move->transfer.state == DISK_DONE)
            enqueue(&mover->copies, move);
        else
            end_in_pool(mover, move);
    }
}

/* O_DIRECT pins a buffer page by page, and gives the disk a segment for each. */
static char *new_buffer(int64_t bytes) {
    if (bytes < HUGE_PAGE_BYTES) return aligned_alloc(getpagesize(), bytes);
    char *buffer = aligned_alloc(HUGE_PAGE_BYTES, round_up(bytes, HUGE_PAGE_BYTES));
    if (buffer) madvise(buffer, round_up(bytes, HUGE_PAGE_BYTES), MADV_HUGEPAGE);
    return buffer;
}

static char *take_buffer(struct mover *mover, const struct record_move *move) {
    void **spare = mover->spares[move->record.kind];
    if (!spare) return new_buffer(stored_bytes(mover, move));
    mover->spares[move->record.kind] = *spare;
    return (char *)spare;
}

static void free_spares(struct mover *mover) {
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        for (void **spare; (spare = mover->spares[kind]); free(spare)) mover->spares[kind] = *spare;
}

static void give_buffers(struct mover *mover, struct disk_lane *lane) {
    for (struct record_move *move, *next = TAILQ_FIRST(&lane->waiting); (move = next);) {
        int64_t bytes = stored_bytes(mover, move);
        int64_t max_bytes =
            move->loads ? min64(max64(MAX_READ_BUFFER_BYTES, 3 * bytes), MAX_BUFFER_BYTES) : MAX_BUFFER_BYTES;
        if (lane->buffers && (lane->buffers == MAX_BUFFERS || lane->buffer_bytes + bytes > max_bytes)) return;
        next = TAILQ_NEXT(move, link);
        TAILQ_REMOVE(&lane->waiting, move, link);
        if (!mover->disk || !(move->buffer = take_buffer(mover, move))) {
            end_in_pool(mover, move);
            continue;
        }
        lane->buffers++;
        lane->buffer_bytes += bytes;
        if (move->loads)
            send_to_disk(mover, move);
        else
            enqueue(&mover->copies, move);
    }
}

/* Without the lock. */
static bool copy(const struct mover *mover, struct record_move *move) {
    struct kv_record *record = &move->record;
    char *bytes = bytes_of(mover, move), *padding = bytes + mover->pool.record_bytes[record->kind];
    int32_t *drafter_end = (int32_t *)(bytes + stored_bytes(mover, move)) - 1;
    if (move->loads) {
        record->drafter_end = *drafter_end;
    } else {
        memset(padding, 0, (char *)drafter_end - padding);
        *drafter_end = record->drafter_end;
    }
    return mover->pool.copy(mover->pool.context, (struct record_copy){record->kind, record->place, bytes, move->loads});
}

static void run_load(struct mover *mover, struct record_move *move) {
    if (!move->group->cancelled && (!move->slot || move->slot->stamp)) {
        pthread_mutex_unlock(&mover->lock);
        move->succeeded = copy(mover, move);
        pthread_mutex_lock(&mover->lock);
    }
    if (move->succeeded && move->record.kind == RECORD_PAGE && !move->record.is_tail)
        ++*(move->slot ? &mover->counters.pages_from_ram : &mover->counters.pages_from_disk);
    end_in_pool(mover, move);
}

static void run_save(struct mover *mover, struct record_move *move) {
    pthread_mutex_unlock(&mover->lock);
    bool copied = copy(mover, move);
    pthread_mutex_lock(&mover->lock);
    if (copied && move->slot) ram_tier_publish(mover->ram, move->slot);
    leave_pool(mover, move);
    if (copied && move->to_disk)
        send_to_disk(mover, move);
    else
        end(mover, move);
}

static void *run(void *argument) {
    struct mover *mover = argument;
    pthread_mutex_lock(&mover->lock);
    for (;;) {
        while (sem_trywait(&mover->work) == 0) continue;
        collect_transfers(mover, &mover->reads);
        collect_transfers(mover, &mover->writes);
        give_buffers(mover, &mover->reads);
        give_buffers(mover, &mover->writes);
        struct record_move *move = TAILQ_FIRST(&mover->copies);
        if (move) {
            TAILQ_REMOVE(&mover->copies, move, link);
            (move->loads ? run_load : run_save)(mover, move);
            continue;
        }
        if (!mover->moves) free_spares(mover);
        if (!mover->moves && mover->stopping) break;
        pthread_mutex_unlock(&mover->lock);
        sem_wait(&mover->work);
        pthread_mutex_lock(&mover->lock);
    }
    pthread_mutex_unlock(&mover->lock);
    return NULL;
}

static void post_work(void *mover) {
    sem_post(&((struct mover *)mover)->work);
}

static void free_mover(struct mover *mover) {
    if (mover->disk) disk_tier_set_wake(mover->disk, NULL, NULL);
    for (int kind = 0; kind < RECORD_KINDS; kind++) free(mover->unread[kind]);
    sem_destroy(&mover->work);
    pthread_cond_destroy(&mover->progress);
    pthread_mutex_destroy(&mover->lock);
    free(mover);
}

struct mover *mover_create(const struct pool_access *pool, struct ram_tier *ram, struct disk_tier *disk,
                           struct error *error) {
    struct mover *mover = malloc(sizeof *mover);
    if (!mover) return error_set(error, "out of memory"), NULL;
    *mover = (struct mover){.pool = *pool, .ram = ram, .disk = disk};
    sem_init(&mover->work, 0, 0);
    pthread_mutex_init(&mover->lock, NULL);
    pthread_cond_init(&mover->progress, NULL);
    TAILQ_INIT(&mover->copies);
    TAILQ_INIT(&mover->reads.waiting);
    TAILQ_INIT(&mover->reads.on_disk);
    TAILQ_INIT(&mover->writes.waiting);
    TAILQ_INIT(&mover->writes.on_disk);
    if (disk) disk_tier_set_wake(disk, post_work, mover);
    int cause = 0;
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        if (!(mover->unread[kind] = calloc(pool->places[kind] + 1, sizeof(int)))) cause = ENOMEM;
    if (cause || (cause = pthread_create(&mover->thread, NULL, run, mover))) {
        error_set(error, "cannot start a thread: %s", strerror(cause));
        free_mover(mover);
        return NULL;
    }
    pthread_setname_np(mover->thread, "kmoe-tiers");
    return mover;
}

void mover_destroy(struct mover *mover) {
    if (!mover) return;
    pthread_mutex_lock(&mover->lock);
    mover->stopping = true;
    pthread_mutex_unlock(&mover->lock);
    sem_post(&mover->work);
    pthread_join(mover->thread, NULL);
    free_mover(mover);
}

void mover_set_wake(struct mover *mover, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&mover->lock);
    mover->wake = wake;
    mover->wake_context = context;
    pthread_mutex_unlock(&mover->lock);
}

/* One of the few that are on their way to the disk from a buffer, and so in no tier's index. */
static bool is_in_buffer(const struct mover *mover, const struct disk_key *key) {
    const struct record_move *move;
    if (!mover->writes.buffers) return false;
    TAILQ_FOREACH(move, &mover->writes.on_disk, link) {
        if (move->buffer && memcmp(&move->transfer.key, key, sizeof *key) == 0) return true;
    }
    return false;
}

bool mover_has(struct mover *mover, enum record_kind kind, const struct kv_identity *identity) {
    struct disk_key key = disk_key_of(kind, identity);
    pthread_mutex_lock(&mover->lock);
    bool in_ram = find_slot(mover, kind, identity);
    while (!in_ram && is_in_buffer(mover, &key)) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
    return in_ram || (mover->disk && disk_tier_has(mover->disk, &key));
}

static struct record_move *create_save(const struct kv_record *record, struct ram_slot *slot, bool to_disk) {
    struct record_move *move = malloc(sizeof *move);
    if (move) *move = (struct record_move){*record, .to_disk = to_disk, .slot = slot};
    return move;
}

/* `slot` is new, or NULL. */
static void save_from_pool(struct mover *mover, const struct kv_record *record, struct ram_slot *slot, bool to_disk,
                           struct move_group *group) {
    struct record_move *move = create_save(record, slot, to_disk);
    if (!move && slot) ram_tier_unpin(mover->ram, slot);
    if (!move) return;
    mover->unread[record->kind][record->place]++;
    begin(mover, move, group);
}

/* A slot that is pinned is on its way to the disk already, or to the pool, which will save it again. */
static void save_from_ram(struct mover *mover, const struct kv_record *record, struct ram_slot *slot, bool to_disk) {
    struct record_move *move = to_disk && !slot->pins ? create_save(record, slot, true) : NULL;
    ram_tier_pin(mover->ram, slot);
    mover->moves += move != NULL;
    if (move)
        send_to_disk(mover, move);
    else
        ram_tier_unpin(mover->ram, slot);
}

void mover_save(struct mover *mover, const struct kv_record *record, int targets, struct move_group *group) {
    struct kv_identity key = key_of(record->kind, &record->identity);
    struct disk_key disk_key = disk_key_of(record->kind, &record->identity);
    pthread_mutex_lock(&mover->lock);
    bool to_disk = targets & SAVE_TO_DISK && mover->disk && !disk_tier_touch(mover->disk, &disk_key) &&
                   !is_in_buffer(mover, &disk_key);
    struct ram_slot *slot = ram_tier_find(mover->ram, &key);
    if (slot) {
        save_from_ram(mover, record, slot, to_disk);
        if (targets & DROP_FROM_RAM) ram_tier_drop(mover->ram, slot);
    } else {
        slot = targets & SAVE_TO_RAM ? ram_tier_reserve(mover->ram, record->kind, &key) : NULL;
        /* A save that has yet to read the place has the same full page. */
        bool queued = mover->unread[record->kind][record->place] && !record->is_tail;
        if (slot || (to_disk && !queued)) save_from_pool(mover, record, slot, to_disk, group);
    }
    pthread_mutex_unlock(&mover->lock);
}

static void hurry_saves(struct move_list *list, enum record_kind kind, int32_t place) {
    for (struct record_move *move, *next = TAILQ_FIRST(list); (move = next);) {
        next = TAILQ_NEXT(move, link);
        if (move->loads || move->record.kind != kind || move->record.place != place) continue;
        TAILQ_REMOVE(list, move, link);
        move->urgent = true;
        enqueue(list, move);
    }
}

void mover_settle(struct mover *mover, enum record_kind kind, int32_t place) {
    pthread_mutex_lock(&mover->lock);
    if (mover->unread[kind][place]) {
        hurry_saves(&mover->copies, kind, place);
        hurry_saves(&mover->writes.waiting, kind, place);
    }
    while (mover->unread[kind][place]) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
}

void mover_claim(struct mover *mover, struct record_move *move) {
    pthread_mutex_lock(&mover->lock);
    move->loads = true;
    if ((move->slot = find_slot(mover, move->record.kind, &move->record.identity)))
        ram_tier_pin(mover->ram, move->slot);
    pthread_mutex_unlock(&mover->lock);
}

void mover_load(struct mover *mover, struct record_move *move, struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    begin(mover, move, group);
    pthread_mutex_unlock(&mover->lock);
}

bool mover_is_done(struct mover *mover, const struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    bool done = !group->pending;
    pthread_mutex_unlock(&mover->lock);
    return done;
}

static void cancel_loads(struct mover *mover, struct move_list *list, const struct move_group *group) {
    for (struct record_move *move, *next = TAILQ_FIRST(list); (move = next);) {
        next = TAILQ_NEXT(move, link);
        if (!move->loads || move->group != group) continue;
        TAILQ_REMOVE(list, move, link);
        end_in_pool(mover, move);
    }
}

void mover_await(struct mover *mover, struct move_group *group, bool cancel) {
    pthread_mutex_lock(&mover->lock);
    if ((group->cancelled = cancel)) {
        cancel_loads(mover, &mover->copies, group);
        cancel_loads(mover, &mover->reads.waiting, group);
        sem_post(&mover->work);
    }
    while (group->pending) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
}

void mover_flush(struct mover *mover) {
    pthread_mutex_lock(&mover->lock);
    while (mover->moves) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
}

struct mover_counters mover_count(struct mover *mover) {
    pthread_mutex_lock(&mover->lock);
    struct mover_counters counters = mover->counters;
    counters.ram_bytes = mover->ram->record_bytes;
    counters.max_ram_bytes = mover->ram->max_bytes;
    pthread_mutex_unlock(&mover->lock);
    return counters;
}
