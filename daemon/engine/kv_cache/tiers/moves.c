/* A move's life: its queue, its group, and what it holds. */
#include "daemon/engine/kv_cache/tiers/moves.h"

#include <stdlib.h>

struct kv_identity move_key(enum record_kind kind, const struct kv_identity *identity) {
    struct kv_identity key = *identity;
    key.bytes[sizeof key.bytes - 1] ^= kind;
    return key;
}

struct record_move *move_create(struct mover *mover, enum move_kind kind, const struct kv_record *record) {
    struct record_move *move = malloc(sizeof *move);
    if (!move) return NULL;
    *move = (struct record_move){kind, *record, .key = move_key(record->kind, &record->identity)};
    mover->moves++;
    return move;
}

char *move_bytes(const struct mover *mover, const struct record_move *move) {
    if (move->slot) return ram_tier_bytes(mover->setup.ram, move->slot);
    return move->buffer ? move->buffer : move->load->fetched;
}

void move_requeue(struct record_move *move, struct move_list *queue) {
    if (move->queue) TAILQ_REMOVE(move->queue, move, link);
    move->queue = queue;
    if (!queue) return;
    if (move->urgent)
        TAILQ_INSERT_HEAD(queue, move, link);
    else
        TAILQ_INSERT_TAIL(queue, move, link);
}

void move_join(struct record_move *move, struct move_group *group) {
    move->group = group;
    move->urgent |= group->urgent;
    group->pending++;
}

void move_leave_group(struct mover *mover, struct record_move *move) {
    if (move->group && !--move->group->pending && mover->wake) mover->wake(mover->wake_context);
    move->group = NULL;
    pthread_cond_broadcast(&mover->progress);
}

static void unlist(struct mover *mover, struct record_move *move) {
    if (move->listed) TAILQ_REMOVE(&mover->saves, move, save_link);
    move->listed = false;
}

void move_leave_pool(struct mover *mover, struct record_move *move) {
    if (move->unread) mover->unread[move->record.kind][move->record.place]--;
    if (move->slot) unlist(mover, move);
    move->unread = move->urgent = false;
    move->load = NULL;
    move_leave_group(mover, move);
}

void move_end(struct mover *mover, struct record_move *move) {
    move_requeue(move, NULL);
    move_leave_pool(mover, move);
    unlist(mover, move);
    if (move->slot) ram_tier_unpin(mover->setup.ram, move->slot);
    lanes_return_buffer(mover, move);
    mover->moves--;
    free(move);
}

struct record_move *move_find_save(const struct mover *mover, const struct kv_identity *key) {
    struct record_move *move;
    TAILQ_FOREACH(move, &mover->saves, save_link) {
        if (identity_equals(&move->key, key)) break;
    }
    return move;
}
