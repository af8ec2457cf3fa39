/* The mover's thread, which copies to and from the pool, and what the engine asks of it. */
#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/tiers/moves.h"
#include "proto/support/clock.h"

int64_t mover_stored_bytes(int64_t record_bytes) {
    return record_bytes ? round_up(record_bytes + (int64_t)sizeof(int32_t), getpagesize()) : 0;
}

static void populate_next(struct mover *mover) {
    int32_t page = mover->populated_pages++;
    pthread_mutex_unlock(&mover->lock);
    mover->setup.pool.populate(mover->setup.pool.context, page);
    pthread_mutex_lock(&mover->lock);
}

/* It releases the lock meanwhile. */
static bool copy(struct mover *mover, struct record_move *move) {
    const struct pool_access *pool = &mover->setup.pool;
    struct kv_record *record = &move->record;
    struct record_copy copy = {record->kind, record->place, move_bytes(mover, move), move->kind == MOVE_LOAD};
    char *padding = copy.bytes + pool->record_bytes[record->kind];
    int32_t *drafter_end = (int32_t *)(copy.bytes + stored_bytes(mover, record->kind)) - 1;
    pthread_mutex_unlock(&mover->lock);
    if (copy.to_pool) {
        record->drafter_end = *drafter_end;
    } else {
        if (move->slot) ram_tier_populate(mover->setup.ram, move->slot);
        memset(padding, 0, (char *)drafter_end - padding);
        *drafter_end = record->drafter_end;
    }
    bool copied = pool->copy(pool->context, copy);
    pthread_mutex_lock(&mover->lock);
    return copied;
}

/* Pages are first taken in rising order, so those below one in use are in use too. */
static void run_load(struct mover *mover, struct record_move *move) {
    const struct kv_record *record = &move->record;
    while (record->kind == RECORD_PAGE && mover->setup.pool.populate && mover->populated_pages <= record->place)
        populate_next(mover);
    if ((!move->slot || move->slot->stamp) && copy(mover, move)) {
        move->load->succeeded = true;
        move->load->record.drafter_end = record->drafter_end;
        if (record->kind == RECORD_PAGE && !record->is_tail)
            ++*(move->slot ? &mover->counters.pages_from_ram : &mover->counters.pages_from_disk);
    }
    move_end(mover, move);
}

static void run_save(struct mover *mover, struct record_move *move) {
    bool copied = copy(mover, move);
    if (copied && move->slot) ram_tier_publish(mover->setup.ram, move->slot);
    move_leave_pool(mover, move);
    if (copied && move->to_disk && !mover->counters.clearing)
        lanes_send(mover, move);
    else
        move_end(mover, move);
}

static bool run_next_copy(struct mover *mover) {
    struct record_move *move;
    TAILQ_FOREACH(move, &mover->copies, link) {
        if (move->kind == MOVE_SAVE || !mover->unread[move->record.kind][move->record.place]) break;
    }
    if (!move) return false;
    move_requeue(move, NULL);
    (move->kind == MOVE_SAVE ? run_save : run_load)(mover, move);
    return true;
}

/* Returns whether it has done some, and lets others have the lock after that. */
static bool clear_some(struct mover *mover) {
    if (!ram_tier_shrink(mover->setup.ram)) {
        mover->counters.clearing = !TAILQ_EMPTY(&mover->writes.on_disk);
        return false;
    }
    pthread_mutex_unlock(&mover->lock);
    sched_yield();
    pthread_mutex_lock(&mover->lock);
    return true;
}

static void wait_for_work(struct mover *mover) {
    double deadline = lanes_deadline(mover);
    pthread_mutex_unlock(&mover->lock);
    if (deadline > 0) {
        /* ThreadSanitizer does not know sem_clockwait. The deadline is checked again on the monotonic clock. */
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        int64_t nanoseconds = until.tv_nsec + (int64_t)(1e9 * fmax(deadline - clock_seconds(), 0));
        sem_timedwait(&mover->work,
                      &(struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000});
    } else {
        sem_wait(&mover->work);
    }
    pthread_mutex_lock(&mover->lock);
}

static void *run(void *argument) {
    struct mover *mover = argument;
    pthread_mutex_lock(&mover->lock);
    for (;;) {
        while (sem_trywait(&mover->work) == 0) continue;
        lanes_advance(mover);
        if (run_next_copy(mover) || (mover->counters.clearing && clear_some(mover))) continue;
        if (!mover->moves) lanes_keep_spares(mover, mover->setup.disk && !mover->stopping);
        if (!mover->moves && mover->stopping) break;
        if (mover->populated_pages < mover->pages_to_populate)
            populate_next(mover);
        else
            wait_for_work(mover);
    }
    pthread_mutex_unlock(&mover->lock);
    return NULL;
}

static void post_work(void *mover) {
    sem_post(&((struct mover *)mover)->work);
}

static void free_mover(struct mover *mover) {
    if (mover->setup.disk) disk_tier_set_wake(mover->setup.disk, NULL, NULL);
    for (int kind = 0; kind < RECORD_KINDS; kind++) free(mover->unread[kind]);
    sem_destroy(&mover->work);
    pthread_cond_destroy(&mover->progress);
    pthread_mutex_destroy(&mover->lock);
    free(mover);
}

struct mover *mover_create(const struct mover_setup *setup, struct error *error) {
    struct mover *mover = malloc(sizeof *mover);
    if (!mover) return error_set(error, "out of memory"), NULL;
    *mover = (struct mover){.setup = *setup};
    sem_init(&mover->work, 0, 0);
    pthread_mutex_init(&mover->lock, NULL);
    pthread_cond_init(&mover->progress, NULL);
    TAILQ_INIT(&mover->copies);
    TAILQ_INIT(&mover->saves);
    TAILQ_INIT(&mover->reads.waiting);
    TAILQ_INIT(&mover->reads.on_disk);
    TAILQ_INIT(&mover->writes.waiting);
    TAILQ_INIT(&mover->writes.on_disk);
    if (setup->disk) disk_tier_set_wake(setup->disk, post_work, mover);
    int cause = 0;
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        if (!(mover->unread[kind] = calloc(setup->pool.places[kind] + 1, sizeof(int)))) cause = ENOMEM;
    if (cause || (cause = pthread_create(&mover->thread, NULL, run, mover))) {
        error_set(error, "cannot start a thread: %s", strerror(cause));
        free_mover(mover);
        return NULL;
    }
    pthread_setname_np(mover->thread, "kmoe-tiers");
    return mover;
}

static void unlock_and_post(struct mover *mover) {
    pthread_mutex_unlock(&mover->lock);
    sem_post(&mover->work);
}

void mover_destroy(struct mover *mover) {
    if (!mover) return;
    pthread_mutex_lock(&mover->lock);
    mover->stopping = true;
    unlock_and_post(mover);
    pthread_join(mover->thread, NULL);
    free_mover(mover);
}

void mover_set_wake(struct mover *mover, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&mover->lock);
    mover->wake = wake;
    mover->wake_context = context;
    pthread_mutex_unlock(&mover->lock);
}

void mover_populate(struct mover *mover, int32_t pages) {
    pthread_mutex_lock(&mover->lock);
    pages = (int32_t)min64(pages, mover->setup.pool.places[RECORD_PAGE]);
    if (mover->setup.pool.populate && pages > mover->pages_to_populate) {
        mover->pages_to_populate = pages;
        sem_post(&mover->work);
    }
    pthread_mutex_unlock(&mover->lock);
}

static bool can_read_from_disk(const struct mover *mover, const struct kv_identity *key) {
    struct disk_key own = disk_key_of(key);
    if (!mover->setup.disk || mover->reads.stalled) return false;
    return disk_tier_has(mover->setup.disk, &own) || (!mover->writes.stalled && move_find_save(mover, key));
}

bool mover_has(struct mover *mover, enum record_kind kind, const struct kv_identity *identity) {
    struct kv_identity key = move_key(kind, identity);
    pthread_mutex_lock(&mover->lock);
    bool found =
        !mover->counters.clearing && (ram_tier_find(mover->setup.ram, &key) || can_read_from_disk(mover, &key));
    pthread_mutex_unlock(&mover->lock);
    return found;
}

/* `slot` is new, or NULL. An `earlier` save that waits for a buffer takes the slot instead. */
static void save_from_pool(struct mover *mover, const struct kv_record *record, struct ram_slot *slot, bool to_disk,
                           struct record_move *earlier) {
    struct record_move *move =
        earlier && earlier->queue == &mover->writes.waiting ? earlier : move_create(mover, MOVE_SAVE, record);
    if (!move && slot) ram_tier_unpin(mover->setup.ram, slot);
    if (!move) return;
    if (move != earlier) {
        move->to_disk = to_disk;
        move->unread = move->listed = true;
        mover->unread[record->kind][record->place]++;
        TAILQ_INSERT_TAIL(&mover->saves, move, save_link);
    }
    move->slot = slot;
    move_requeue(move, slot ? &mover->copies : &mover->writes.waiting);
    sem_post(&mover->work);
}

/* A slot that is pinned is on its way to the disk already, or to the pool, which will save it again. */
static void save_from_ram(struct mover *mover, const struct kv_record *record, struct ram_slot *slot, bool to_disk) {
    struct record_move *move = to_disk && !slot->pins ? move_create(mover, MOVE_SAVE, record) : NULL;
    ram_tier_pin(mover->setup.ram, slot);
    if (!move) {
        ram_tier_unpin(mover->setup.ram, slot);
        return;
    }
    move->slot = slot;
    lanes_send(mover, move);
    sem_post(&mover->work); /* for the deadline */
}

static void save(struct mover *mover, const struct kv_record *record, int targets) {
    struct disk_tier *disk = mover->setup.disk;
    struct kv_identity key = move_key(record->kind, &record->identity);
    struct disk_key disk_key = disk_key_of(&key);
    bool disk_lacks_it = disk && !(targets & SAVE_TO_DISK ? disk_tier_touch : disk_tier_has)(disk, &disk_key);
    struct record_move *earlier = disk_lacks_it ? move_find_save(mover, &key) : NULL;
    bool to_disk = targets & SAVE_TO_DISK && disk_lacks_it && !earlier && !mover->writes.stalled;
    struct ram_slot *slot = ram_tier_find(mover->setup.ram, &key);
    if (slot) {
        save_from_ram(mover, record, slot, to_disk);
        if (targets & DROP_FROM_RAM) ram_tier_drop(mover->setup.ram, slot);
        return;
    }
    if (targets & SAVE_TO_RAM) slot = ram_tier_reserve(mover->setup.ram, record->kind, &key);
    if (slot || to_disk) save_from_pool(mover, record, slot, to_disk, earlier);
}

void mover_save(struct mover *mover, const struct kv_record *record, int targets) {
    pthread_mutex_lock(&mover->lock);
    if (!mover->counters.clearing) save(mover, record, targets);
    pthread_mutex_unlock(&mover->lock);
}

/* Returns whether any save of the place is outside the group. The newest are the likeliest. */
static bool gather_saves(struct mover *mover, enum record_kind kind, int32_t place, struct move_group *group) {
    bool outside = false;
    int left = mover->unread[kind][place];
    for (struct record_move *move = TAILQ_LAST(&mover->saves, move_list); left;
         move = TAILQ_PREV(move, move_list, save_link)) {
        if (!move->unread || move->record.kind != kind || move->record.place != place) continue;
        left--;
        if (group && !move->group) move_join(move, group);
        if (group && move->group == group) continue;
        outside = move->urgent = true;
        move_requeue(move, move->queue);
    }
    return outside;
}

bool mover_vacate(struct mover *mover, enum record_kind kind, int32_t place, struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    if (mover->unread[kind][place]) sem_post(&mover->work);
    while (gather_saves(mover, kind, place, group)) pthread_cond_wait(&mover->progress, &mover->lock);
    bool joined = mover->unread[kind][place];
    pthread_mutex_unlock(&mover->lock);
    return joined;
}

void mover_claim(struct mover *mover, struct record_load *load) {
    struct kv_identity key = move_key(load->record.kind, &load->record.identity);
    pthread_mutex_lock(&mover->lock);
    load->claimed = true;
    if ((load->slot = ram_tier_find(mover->setup.ram, &key))) ram_tier_pin(mover->setup.ram, load->slot);
    pthread_mutex_unlock(&mover->lock);
}

/* The move takes over the pin, so that the slot can go as soon as it has been read. */
static void start_load(struct mover *mover, enum move_kind kind, struct record_load *load, struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    bool in_memory = record_load_is_in_memory(load);
    struct record_move *move = in_memory || mover->setup.disk ? move_create(mover, kind, &load->record) : NULL;
    if (move) {
        move->load = load;
        move->slot = load->slot;
        load->slot = NULL;
        move_join(move, group);
        move_requeue(move, in_memory ? &mover->copies : &mover->reads.waiting);
    }
    unlock_and_post(mover);
}

void mover_fetch(struct mover *mover, struct record_load *load, struct move_group *group) {
    if (!load->slot) start_load(mover, MOVE_FETCH, load, group);
}

void mover_load(struct mover *mover, struct record_load *load, struct move_group *group) {
    start_load(mover, MOVE_LOAD, load, group);
}

void mover_unclaim(struct mover *mover, struct record_load *load) {
    free(load->fetched);
    if (!load->slot) return;
    pthread_mutex_lock(&mover->lock);
    ram_tier_unpin(mover->setup.ram, load->slot);
    pthread_mutex_unlock(&mover->lock);
}

bool mover_is_done(struct mover *mover, const struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    bool done = !group->pending;
    pthread_mutex_unlock(&mover->lock);
    return done;
}

void mover_await(struct mover *mover, struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    while (group->pending) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
}

static void cancel_in(struct mover *mover, struct move_list *queue, const struct move_group *group) {
    for (struct record_move *move, *next = TAILQ_FIRST(queue); group->pending && (move = next);) {
        next = TAILQ_NEXT(move, link);
        if (move->group != group) continue;
        if (move->kind == MOVE_SAVE)
            move_leave_group(mover, move);
        else
            (queue == &mover->reads.on_disk ? move_leave_pool : move_end)(mover, move);
    }
}

void mover_cancel(struct mover *mover, struct move_group *group) {
    pthread_mutex_lock(&mover->lock);
    cancel_in(mover, &mover->copies, group);
    cancel_in(mover, &mover->writes.waiting, group);
    cancel_in(mover, &mover->reads.waiting, group);
    cancel_in(mover, &mover->reads.on_disk, group);
    unlock_and_post(mover);
    mover_await(mover, group);
}

void mover_flush(struct mover *mover) {
    pthread_mutex_lock(&mover->lock);
    while (mover->moves) pthread_cond_wait(&mover->progress, &mover->lock);
    pthread_mutex_unlock(&mover->lock);
}

void mover_clear(struct mover *mover) {
    pthread_mutex_lock(&mover->lock);
    mover->counters.clearing = true;
    while (!TAILQ_EMPTY(&mover->writes.waiting)) move_end(mover, TAILQ_FIRST(&mover->writes.waiting));
    unlock_and_post(mover);
}

struct mover_counters mover_count(struct mover *mover) {
    pthread_mutex_lock(&mover->lock);
    struct mover_counters counters = mover->counters;
    counters.ram_bytes = mover->setup.ram->record_bytes;
    counters.max_ram_bytes = mover->setup.ram->max_bytes;
    pthread_mutex_unlock(&mover->lock);
    return counters;
}
