/* The mover's traffic with the disk tier: its buffers, and what is given up when the disk is slow or hangs. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/tiers/moves.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

/* For each direction; one record may be larger. A save that the engine waits for may take as much again. */
enum { MAX_BUFFERS = 32, MAX_BUFFER_BYTES = 128 << 20 };
/* A new buffer's page faults can cost more than reading into it, so those of a restore are made beforehand. Together
 * they are larger than an L3 cache: a virtual disk fills one at half its rate while another core's cache has it. */
enum { READ_BUFFER_BYTES = 72 << 20, MIN_READ_BUFFERS = 4 };

struct disk_key disk_key_of(const struct kv_identity *key) {
    struct disk_key own;
    _Static_assert(sizeof own == sizeof *key, "a record has one key in both tiers");
    memcpy(own.bytes, key->bytes, sizeof own);
    return own;
}

static struct disk_lane *lane_of(struct mover *mover, const struct record_move *move) {
    return move->kind == MOVE_SAVE ? &mover->writes : &mover->reads;
}

static int64_t max_read_bytes(int64_t record_bytes) {
    return min64(max64(READ_BUFFER_BYTES, MIN_READ_BUFFERS * record_bytes), MAX_BUFFER_BYTES);
}

/* O_DIRECT pins a buffer page by page, and gives the disk a segment for each. */
static char *new_buffer(int64_t bytes) {
    if (bytes < HUGE_PAGE_BYTES) return aligned_alloc(getpagesize(), bytes);
    char *buffer = aligned_alloc(HUGE_PAGE_BYTES, round_up(bytes, HUGE_PAGE_BYTES));
    if (!buffer) return NULL;
    madvise(buffer, round_up(bytes, HUGE_PAGE_BYTES), MADV_HUGEPAGE);
    return buffer;
}

static void push_spare(struct spare_buffers *spares, void *buffer) {
    *(void **)buffer = spares->first;
    spares->first = buffer;
    spares->count++;
}

static char *pop_spare(struct spare_buffers *spares) {
    void **buffer = spares->first;
    spares->first = *buffer;
    spares->count--;
    return (char *)buffer;
}

void lanes_keep_spares(struct mover *mover, bool for_restore) {
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++) {
        struct spare_buffers *spares = &mover->spares[kind];
        int64_t bytes = stored_bytes(mover, kind);
        int64_t kept =
            for_restore && kind == RECORD_PAGE && bytes ? min64(max_read_bytes(bytes) / bytes, MAX_BUFFERS) : 0;
        while (spares->count > kept) free(pop_spare(spares));
        for (char *buffer; spares->count < kept && (buffer = new_buffer(bytes));)
            push_spare(spares, memset(buffer, 0, bytes));
    }
}

static bool has_room(const struct disk_lane *lane, const struct record_move *move, int64_t bytes) {
    int shares = move->kind == MOVE_SAVE && move->urgent ? 2 : 1;
    int64_t max_bytes = move->kind == MOVE_SAVE ? MAX_BUFFER_BYTES : max_read_bytes(bytes);
    return lane->buffers < shares ||
           (lane->buffers < shares * MAX_BUFFERS && lane->buffer_bytes + bytes <= shares * max_bytes);
}

static bool lend_buffer(struct mover *mover, struct record_move *move) {
    struct spare_buffers *spares = &mover->spares[move->record.kind];
    int64_t bytes = stored_bytes(mover, move->record.kind);
    if (!(move->buffer = spares->count ? pop_spare(spares) : new_buffer(bytes))) return false;
    lane_of(mover, move)->buffers++;
    lane_of(mover, move)->buffer_bytes += bytes;
    return true;
}

static char *take_buffer(struct mover *mover, struct record_move *move) {
    char *buffer = move->buffer;
    lane_of(mover, move)->buffers--;
    lane_of(mover, move)->buffer_bytes -= stored_bytes(mover, move->record.kind);
    move->buffer = NULL;
    return buffer;
}

void lanes_return_buffer(struct mover *mover, struct record_move *move) {
    if (move->buffer) push_spare(&mover->spares[move->record.kind], take_buffer(mover, move));
}

void lanes_send(struct mover *mover, struct record_move *move) {
    struct disk_lane *lane = lane_of(mover, move);
    move->part = (struct iovec){move_bytes(mover, move), stored_bytes(mover, move->record.kind)};
    move->transfer = (struct disk_transfer){.key = disk_key_of(&move->key), .parts = &move->part, .part_count = 1};
    if (TAILQ_EMPTY(&lane->on_disk)) mover->disk_progress = clock_seconds();
    move_requeue(move, &lane->on_disk);
    (move->kind == MOVE_SAVE ? disk_tier_write : disk_tier_read)(mover->setup.disk, &move->transfer);
}

static void collect_transfers(struct mover *mover, struct disk_lane *lane) {
    for (struct record_move *move; (move = TAILQ_FIRST(&lane->on_disk)) && move->transfer.state != DISK_PENDING;) {
        bool wanted = move->load && move->transfer.state == DISK_DONE;
        mover->disk_progress = clock_seconds();
        lane->stalled = false;
        if (wanted && move->kind == MOVE_FETCH) move->load->fetched = take_buffer(mover, move);
        if (wanted && move->kind == MOVE_LOAD)
            move_requeue(move, &mover->copies);
        else
            move_end(mover, move);
    }
}

static bool may_stall(const struct disk_lane *lane) {
    return !lane->stalled && !TAILQ_EMPTY(&lane->on_disk);
}

double lanes_deadline(const struct mover *mover) {
    bool busy = may_stall(&mover->reads) || may_stall(&mover->writes);
    return busy ? mover->disk_progress + mover->setup.disk_timeout_seconds : 0;
}

static void note_stall(struct mover *mover, struct disk_lane *lane) {
    if (!may_stall(lane)) return;
    log_warning("the disk of --cache-dir has not ended a %s in %g seconds; requests do without that until it does",
                lane == &mover->reads ? "read" : "write", mover->setup.disk_timeout_seconds);
    lane->stalled = true;
    struct record_move *move;
    TAILQ_FOREACH(move, &lane->on_disk, link) move_leave_pool(mover, move);
}

static void give_up_awaited(struct mover *mover, struct disk_lane *lane) {
    for (struct record_move *move, *next = TAILQ_FIRST(&lane->waiting); (move = next);) {
        next = TAILQ_NEXT(move, link);
        if (move->group) move_end(mover, move);
    }
}

static bool awaits_its_write(const struct mover *mover, const struct record_move *move) {
    struct disk_key key = disk_key_of(&move->key);
    return move->kind != MOVE_SAVE && !mover->writes.stalled && !disk_tier_has(mover->setup.disk, &key) &&
           move_find_save(mover, &move->key);
}

static void give_buffers(struct mover *mover, struct disk_lane *lane) {
    if (lane->stalled) give_up_awaited(mover, lane);
    for (struct record_move *move; (move = TAILQ_FIRST(&lane->waiting));) {
        bool fits = has_room(lane, move, stored_bytes(mover, move->record.kind));
        if (fits ? awaits_its_write(mover, move) : !move->urgent) return;
        if (!fits || !lend_buffer(mover, move))
            move_end(mover, move);
        else if (move->kind == MOVE_SAVE)
            move_requeue(move, &mover->copies);
        else
            lanes_send(mover, move);
    }
}

void lanes_advance(struct mover *mover) {
    collect_transfers(mover, &mover->reads);
    collect_transfers(mover, &mover->writes);
    double deadline = lanes_deadline(mover);
    if (deadline > 0 && clock_seconds() >= deadline) {
        note_stall(mover, &mover->reads);
        note_stall(mover, &mover->writes);
    }
    give_buffers(mover, &mover->writes);
    give_buffers(mover, &mover->reads);
}
