/* Part of a file of the hub's, fetched as bounded ranges over several connections, and handed over in order.
 *
 * The hub refuses an open range of a very large file. The connection with the earliest range streams it, and the others
 * hold theirs in memory until their turn. So the file on disk never has a hole: its size says where to resume, as
 * huggingface_hub expects too, it is hashed in one pass, and the file system needs no sparse files. */
#include "client/cli/hub/ranges.h"

#include <pthread.h>
#include <sys/param.h>

#include "client/cli/hub/http.h"
#include "proto/support/size.h"

#define RANGE_BYTES (32 * MIB)

struct range_fetch {
    const struct range_request *request;
    struct path url;
    _Atomic int64_t next;  /* the first byte that no connection has claimed */
    _Atomic int64_t taken; /* the bytes before this have been handed over */
    atomic_bool failed;
    struct error *error;  /* set by the first connection that fails */
    pthread_mutex_t lock; /* with `turn`, for those that wait for `taken` or `failed` */
    pthread_cond_t turn;
    pthread_t helpers[MAX_JOBS]; /* only the calling thread starts them */
    int helper_count;
};

struct range_worker {
    struct range_fetch *fetch;
    int64_t held_start; /* the offset of `held`, or of the next byte if it is empty */
    struct array held;
    bool recruits; /* it is the calling thread, and the server obeys ranges */
};

static void *help(void *context);

/* A job becomes spare whenever another file ends, so this is tried as bytes arrive. */
static void recruit(struct range_fetch *fetch) {
    atomic_int *spare = fetch->request->spare_jobs;
    int count = *spare;
    if (count <= 0 || fetch->next >= fetch->request->end || fetch->helper_count == MAX_JOBS ||
        !atomic_compare_exchange_strong(spare, &count, count - 1))
        return;
    if (pthread_create(&fetch->helpers[fetch->helper_count], NULL, help, fetch))
        ++*spare;
    else
        fetch->helper_count++;
}

static void wake_others(struct range_fetch *fetch) {
    pthread_mutex_lock(&fetch->lock);
    pthread_cond_broadcast(&fetch->turn);
    pthread_mutex_unlock(&fetch->lock);
}

static bool hand_over(struct range_worker *worker, struct span bytes, struct error *error) {
    const struct range_request *request = worker->fetch->request;
    if (!bytes.length) return true;
    if (!request->take(request->context, worker->held_start, bytes, error)) return false;
    worker->held_start += (int64_t)bytes.length;
    worker->fetch->taken = worker->held_start;
    return true;
}

static bool hand_over_held(struct range_worker *worker, struct error *error) {
    struct span held = {worker->held.items, worker->held.count};
    worker->held.count = 0;
    return hand_over(worker, held, error);
}

static bool take_bytes(struct download *download, struct span bytes, struct error *error) {
    struct range_worker *worker = download->context;
    if (worker->recruits) recruit(worker->fetch);
    if (worker->fetch->taken == worker->held_start)
        return hand_over_held(worker, error) && hand_over(worker, bytes, error);
    return array_reserve(&worker->held, RANGE_BYTES - worker->held.count, 1, error) &&
           array_append(&worker->held, bytes.bytes, bytes.length, 1, error);
}

/* A server that ignores ranges sends the whole file, so one connection takes all of it. */
static void begin_response(struct download *download, bool ranged) {
    struct range_worker *worker = download->context;
    struct range_fetch *fetch = worker->fetch;
    worker->recruits = ranged;
    if (!ranged && !fetch->helper_count) fetch->next = download->end = fetch->request->end;
}

/* The connection whose turn it is never waits here, and it wakes the others when its range ends or fails. */
static bool finish_range(struct range_worker *worker, struct error *error) {
    struct range_fetch *fetch = worker->fetch;
    pthread_mutex_lock(&fetch->lock);
    while (worker->held.count && fetch->taken != worker->held_start && !fetch->failed)
        pthread_cond_wait(&fetch->turn, &fetch->lock);
    pthread_mutex_unlock(&fetch->lock);
    return fetch->failed || hand_over_held(worker, error);
}

static void work(struct range_fetch *fetch, bool first) {
    const struct range_request *request = fetch->request;
    struct range_worker worker = {.fetch = fetch};
    struct download download = {.url = fetch->url.text,
                                .what = request->file->path,
                                .size = request->file->size,
                                .retries = request->retries,
                                .take = take_bytes,
                                .begin = first ? begin_response : NULL,
                                .context = &worker,
                                .abandoned = &fetch->failed};
    while (!fetch->failed && (worker.held_start = atomic_fetch_add(&fetch->next, RANGE_BYTES)) < request->end) {
        download.received = worker.held_start;
        download.end = MIN(worker.held_start + RANGE_BYTES, request->end);
        struct error error;
        if (!(http_get(request->hub, &download, &error) && finish_range(&worker, &error)) &&
            !atomic_exchange(&fetch->failed, true))
            *fetch->error = error;
        wake_others(fetch);
    }
    http_close(&download);
    free(worker.held.items);
}

static void *help(void *context) {
    struct range_fetch *fetch = context;
    work(fetch, false);
    ++*fetch->request->spare_jobs;
    return NULL;
}

bool ranges_fetch(const struct range_request *request, struct error *error) {
    const struct hub *hub = request->hub;
    struct range_fetch fetch = {
        .request = request,
        .url =
            http_url(hub, path_of("%s/resolve/%s", hub->name->repository, hub->commit).text, request->file->path, true),
        .next = request->start,
        .taken = request->start,
        .error = error,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .turn = PTHREAD_COND_INITIALIZER,
    };
    work(&fetch, true);
    for (int i = 0; i < fetch.helper_count; i++) pthread_join(fetch.helpers[i], NULL);
    return !fetch.failed;
}
