/* The disk tier's queues and threads. One thread reads. The other writes and makes every change to the folder, so that
 * no restore waits for the file system's journal. */
#include "daemon/engine/kv_cache/disk/disk_tier.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/disk/file_ring.h"
#include "daemon/engine/kv_cache/disk/record.h"
#include "daemon/engine/kv_cache/disk/record_folder.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

/* The disk has two of a thread's records, and more while they are small. It gets the next ones before those that have
 * come back are checked, since a virtual disk may return all that it has at once. */
enum { QUEUE_DEPTH = 16, MAX_READING_BYTES = 8 << 20, MAX_WRITING_BYTES = 16 << 20 };
/* Buffers are freed after so long without work, and a larger one at once. */
enum { IDLE_MILLISECONDS = 1000, MAX_KEPT_BUFFER_BYTES = 16 << 20 };

struct active_transfer {
    struct whole_file file;         /* first, as the ring hands it back */
    struct disk_transfer *transfer; /* NULL while this is free */
    struct record_layout layout;
    struct partial_record partial; /* a write's */
    STAILQ_ENTRY(active_transfer) link;
};

struct transfer_queue {
    struct disk_tier *tier;
    TAILQ_HEAD(, disk_transfer) waiting; /* these two are under the tier's lock */
    int pending;                         /* waiting or active */
    int doorbell;                        /* an eventfd */
    atomic_bool rung;
    pthread_t thread;
    bool has_thread;

    /* The thread's own. */
    struct file_ring ring;
    struct active_transfer active[QUEUE_DEPTH];
    int in_flight, on_disk;
    int64_t bytes_on_disk;
    STAILQ_HEAD(, active_transfer) returned; /* in flight, and no longer on the disk */
    bool lacks_room;                         /* until a write in flight ends */
    int logged_cause;
};

struct disk_tier {
    struct record_folder folder;
    struct transfer_queue reads, writes;
    atomic_bool closing;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t flushed;
    void (*wake)(void *context);
    void *context;
    struct disk_tier_counters counters;
};

static bool is_for_writes(const struct transfer_queue *queue) {
    return queue == &queue->tier->writes;
}

static void ring_doorbell(struct transfer_queue *queue) {
    if (!atomic_exchange(&queue->rung, true)) eventfd_write(queue->doorbell, 1);
}

/* Adds `amount` to one of the tier's counters. The transfer is then the caller's again. */
static void end_transfer(struct transfer_queue *queue, struct active_transfer *active, enum disk_state state,
                         int64_t *counter, int64_t amount) {
    struct disk_tier *tier = queue->tier;
    if (active->layout.rest_room > MAX_KEPT_BUFFER_BYTES) record_layout_free(&active->layout);
    pthread_mutex_lock(&tier->lock);
    *counter += amount;
    active->transfer->state = state;
    active->transfer = NULL;
    if (!--queue->pending) pthread_cond_broadcast(&tier->flushed);
    if (!tier->reads.pending && !is_for_writes(queue) && tier->writes.pending) ring_doorbell(&tier->writes);
    if (tier->wake) tier->wake(tier->context);
    pthread_mutex_unlock(&tier->lock);
}

/* A fault tends to last, so the log has only its start. */
static bool is_news(struct transfer_queue *queue, int cause) {
    bool news = cause != queue->logged_cause;
    queue->logged_cause = cause;
    return news;
}

static void end_read(struct transfer_queue *queue, struct active_transfer *active, int cause) {
    struct disk_tier *tier = queue->tier;
    if (!cause) {
        end_transfer(queue, active, DISK_DONE, &tier->counters.read_bytes, active->layout.file_bytes);
        return;
    }
    bool may_be_sound = cause == ENOMEM || cause == EMFILE || cause == ENFILE;
    bool absent = cause == ENOENT || cause == EBADF;
    if (!may_be_sound) disk_tier_forget(tier, &active->transfer->key);
    if (!absent && is_news(queue, cause))
        log_warning("%s/" CACHE_SUBFOLDER "/%s %s%s, so its tokens are computed again", tier->folder.path,
                    record_name_of(&active->transfer->key).text,
                    cause == EBADMSG ? "is damaged or in another format" : "cannot be read: ",
                    cause == EBADMSG ? "" : strerror(cause));
    end_transfer(queue, active, DISK_FAILED, &tier->counters.damaged_records, !may_be_sound && !absent);
}

static void end_write(struct transfer_queue *queue, struct active_transfer *active, int cause) {
    struct disk_tier *tier = queue->tier;
    if (!cause) {
        end_transfer(queue, active, DISK_DONE, &tier->counters.written_bytes, active->layout.file_bytes);
        return;
    }
    if (is_news(queue, cause))
        log_warning("cannot write %s of the KV cache to %s: %s; what is not kept is computed again when it is needed",
                    size_format(active->layout.file_bytes).text, tier->folder.path,
                    cause == E2BIG ? "that is more than --cache-disk" : strerror(cause));
    end_transfer(queue, active, DISK_FAILED, &tier->counters.failed_writes, 1);
}

static void take_back(struct transfer_queue *queue, struct active_transfer *active) {
    queue->on_disk--;
    queue->bytes_on_disk -= active->file.bytes;
    STAILQ_INSERT_TAIL(&queue->returned, active, link);
}

/* Returns whether any had come back. */
static bool finish_next(struct transfer_queue *queue) {
    struct active_transfer *active = STAILQ_FIRST(&queue->returned);
    if (!active) return false;
    STAILQ_REMOVE_HEAD(&queue->returned, link);
    int cause = active->file.cause;
    queue->in_flight--;
    queue->lacks_room = false;
    if (is_for_writes(queue)) {
        end_write(queue, active, record_folder_end(&queue->tier->folder, &active->partial, cause));
    } else {
        close(active->file.descriptor);
        end_read(queue, active, cause || record_unseal(&active->layout, active->transfer) ? cause : EBADMSG);
    }
    return true;
}

static void start_file(struct transfer_queue *queue, struct active_transfer *active, int descriptor) {
    struct record_layout *layout = &active->layout;
    active->file = (struct whole_file){descriptor, is_for_writes(queue), layout->vectors, layout->vector_count,
                                       .bytes = layout->file_bytes};
    queue->in_flight++;
    queue->on_disk++;
    queue->bytes_on_disk += layout->file_bytes;
    if (file_ring_start(&queue->ring, &active->file)) return;
    take_back(queue, active);
    finish_next(queue);
}

static void start_read(struct transfer_queue *queue, struct active_transfer *active) {
    if (!record_lay_out(&active->layout, active->transfer)) {
        end_read(queue, active, ENOMEM);
        return;
    }
    int descriptor = record_folder_open_file(&queue->tier->folder, &active->transfer->key, active->layout.file_bytes);
    if (descriptor < 0)
        end_read(queue, active, errno);
    else
        start_file(queue, active, descriptor);
}

static void put_back(struct transfer_queue *queue, struct active_transfer *active) {
    pthread_mutex_lock(&queue->tier->lock);
    TAILQ_INSERT_HEAD(&queue->waiting, active->transfer, link);
    pthread_mutex_unlock(&queue->tier->lock);
    active->transfer = NULL;
    queue->lacks_room = true;
}

static void start_write(struct transfer_queue *queue, struct active_transfer *active) {
    struct disk_tier *tier = queue->tier;
    if (disk_tier_touch(tier, &active->transfer->key)) {
        end_transfer(queue, active, DISK_DONE, &tier->counters.written_bytes, 0);
        return;
    }
    int cause = record_lay_out(&active->layout, active->transfer) ? 0 : ENOMEM;
    active->partial.file = (struct record_file){active->transfer->key, .bytes = active->layout.file_bytes};
    if (!cause) cause = record_folder_begin(&tier->folder, &active->partial);
    if (cause == EAGAIN && queue->in_flight) {
        put_back(queue, active);
    } else if (cause) {
        end_write(queue, active, cause);
    } else {
        record_seal(&active->layout, active->transfer);
        start_file(queue, active, active->partial.descriptor);
    }
}

/* Returns whether there was one to start. */
static bool start_next(struct transfer_queue *queue) {
    struct disk_tier *tier = queue->tier;
    bool writes = is_for_writes(queue);
    if (queue->lacks_room || queue->in_flight == QUEUE_DEPTH ||
        (queue->on_disk >= 2 && queue->bytes_on_disk >= (writes ? MAX_WRITING_BYTES : MAX_READING_BYTES)))
        return false;
    pthread_mutex_lock(&tier->lock);
    struct disk_transfer *transfer = writes && tier->reads.pending ? NULL : TAILQ_FIRST(&queue->waiting);
    if (transfer) TAILQ_REMOVE(&queue->waiting, transfer, link);
    pthread_mutex_unlock(&tier->lock);
    if (!transfer) return false;
    struct active_transfer *active = queue->active;
    while (active->transfer) active++;
    active->transfer = transfer;
    (writes ? start_write : start_read)(queue, active);
    return true;
}

static void free_buffers(struct transfer_queue *queue) {
    for (int i = 0; i < QUEUE_DEPTH; i++) record_layout_free(&queue->active[i].layout);
}

static void wait_for_work(struct transfer_queue *queue) {
    struct pollfd sources[] = {{queue->doorbell, .events = POLLIN},
                               {file_ring_descriptor(&queue->ring), .events = POLLIN},
                               {is_for_writes(queue) ? queue->tier->folder.events : -1, .events = POLLIN}};
    double due = is_for_writes(queue) ? queue->tier->folder.uses_due : 0;
    if (due > 0) {
        poll(sources, 3, 1 + (int)(1000 * fmax(due - clock_seconds(), 0)));
    } else if (poll(sources, 3, IDLE_MILLISECONDS) == 0) {
        if (!queue->in_flight) free_buffers(queue);
        poll(sources, 3, -1);
    }
    eventfd_read(queue->doorbell, &(eventfd_t){0});
    queue->rung = false;
}

static void *serve_queue(void *argument) {
    struct transfer_queue *queue = argument;
    pthread_setname_np(pthread_self(), is_for_writes(queue) ? "kmoe-kv-write" : "kmoe-kv-read");
    file_ring_init(&queue->ring, QUEUE_DEPTH);
    for (;;) {
        bool last = queue->tier->closing;
        bool busy = is_for_writes(queue) && record_folder_update(&queue->tier->folder, last);
        for (struct whole_file *file; (file = file_ring_take(&queue->ring));)
            take_back(queue, (struct active_transfer *)file);
        if (start_next(queue) || finish_next(queue) || busy) continue;
        if (last) break;
        wait_for_work(queue);
    }
    file_ring_free(&queue->ring);
    free_buffers(queue);
    return NULL;
}

/* The thread takes no signal. So a write past "ulimit -f" fails, and SIGXFSZ does not end the daemon. */
static bool start_queue(struct disk_tier *tier, struct transfer_queue *queue, struct error *error) {
    queue->tier = tier;
    TAILQ_INIT(&queue->waiting);
    STAILQ_INIT(&queue->returned);
    queue->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = queue->doorbell < 0 ? errno : pthread_create(&queue->thread, NULL, serve_queue, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    queue->has_thread = !cause;
    return !cause || fail(error, "cannot start a thread for --cache-dir: %s", strerror(cause));
}

static void stop_queue(struct transfer_queue *queue) {
    if (queue->has_thread) {
        eventfd_write(queue->doorbell, 1);
        pthread_join(queue->thread, NULL);
    }
    if (queue->tier && queue->doorbell >= 0) close(queue->doorbell);
}

struct disk_tier *disk_tier_open(const char *folder, int64_t max_bytes, struct error *error) {
    struct disk_tier *tier = calloc(1, sizeof *tier);
    if (!tier) {
        error_set(error, "out of memory");
        return NULL;
    }
    pthread_mutex_init(&tier->lock, NULL);
    pthread_cond_init(&tier->flushed, NULL);
    if (record_folder_open(&tier->folder, folder, max_bytes, error) && start_queue(tier, &tier->writes, error) &&
        start_queue(tier, &tier->reads, error))
        return tier;
    disk_tier_close(tier);
    return NULL;
}

void disk_tier_set_wake(struct disk_tier *tier, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&tier->lock);
    tier->wake = wake;
    tier->context = context;
    pthread_mutex_unlock(&tier->lock);
}

bool disk_tier_has(struct disk_tier *tier, const struct disk_key *key) {
    return record_index_has(&tier->folder.index, key);
}

bool disk_tier_touch(struct disk_tier *tier, const struct disk_key *key) {
    if (!record_index_touch(&tier->folder.index, key)) return false;
    ring_doorbell(&tier->writes);
    return true;
}

void disk_tier_forget(struct disk_tier *tier, const struct disk_key *key) {
    if (record_index_forget(&tier->folder.index, key)) ring_doorbell(&tier->writes);
}

static void enqueue(struct transfer_queue *queue, struct disk_transfer *transfer) {
    transfer->state = DISK_PENDING;
    pthread_mutex_lock(&queue->tier->lock);
    TAILQ_INSERT_TAIL(&queue->waiting, transfer, link);
    queue->pending++;
    pthread_mutex_unlock(&queue->tier->lock);
    ring_doorbell(queue);
}

void disk_tier_read(struct disk_tier *tier, struct disk_transfer *transfer) {
    enqueue(&tier->reads, transfer);
}

void disk_tier_write(struct disk_tier *tier, struct disk_transfer *transfer) {
    enqueue(&tier->writes, transfer);
}

struct disk_tier_counters disk_tier_count(struct disk_tier *tier) {
    pthread_mutex_lock(&tier->lock);
    struct disk_tier_counters counters = tier->counters;
    pthread_mutex_unlock(&tier->lock);
    counters.path = tier->folder.path;
    counters.max_bytes = tier->folder.max_bytes;
    counters.bytes = record_index_bytes(&tier->folder.index, &counters.records);
    return counters;
}

void disk_tier_flush(struct disk_tier *tier) {
    pthread_mutex_lock(&tier->lock);
    while (tier->reads.pending || tier->writes.pending) pthread_cond_wait(&tier->flushed, &tier->lock);
    pthread_mutex_unlock(&tier->lock);
}

void disk_tier_close(struct disk_tier *tier) {
    if (!tier) return;
    disk_tier_flush(tier);
    tier->closing = true;
    stop_queue(&tier->reads);
    stop_queue(&tier->writes);
    record_folder_close(&tier->folder);
    free(tier);
}
