/* The files that the cache lacks: a check that they are of use and fit, and a thread for each of several at once. */
#include <errno.h>
#include <pthread.h>
#include <sys/param.h>
#include <sys/statvfs.h>
#include <time.h>

#include "client/cli/hub/session.h"
#include "client/cli/terminal.h"
#include "proto/support/log.h"
#include "proto/support/sidecar.h"
#include "proto/support/size.h"

struct download_task {
    const struct hub_file *file;
    int64_t resumed;
};

struct download_queue {
    struct hub *hub;
    struct array tasks;
    int64_t total, resumed; /* bytes */
    bool has_weights;
    atomic_size_t next;
    struct transfers transfers;
    struct error *error; /* set by the first thread that fails */
};

static bool list_tasks(struct download_queue *queue) {
    queue->tasks.count = 0;
    queue->next = 0;
    queue->total = queue->resumed = 0;
    for (size_t i = 0; i < queue->hub->files.count; i++) {
        const struct hub_file *file = hub_file_at(queue->hub, i);
        if (!file->wanted || cache_has(queue->hub, file)) continue;
        struct download_task task = {file, blob_resumable(queue->hub, file)};
        if (!array_append(&queue->tasks, &task, 1, sizeof task, queue->error)) return false;
        queue->total += file->size;
        queue->resumed += task.resumed;
        queue->has_weights |= hub_file_is_weights(file);
    }
    queue->transfers.done = queue->resumed;
    return true;
}

/* Some network file systems report no size at all. */
static bool check_room(const struct download_queue *queue) {
    const struct hub *hub = queue->hub;
    struct statvfs disk;
    if (statvfs(cache_blob(hub, &(struct hub_file){0}, "").text, &disk) || !disk.f_blocks) return true;
    int64_t room = (int64_t)(disk.f_bavail * disk.f_frsize), need = queue->total - queue->resumed;
    return need <= room ||
           fail(queue->error,
                "%s needs %s more on the disk of %s, which has %s free; make room, or set HF_HUB_CACHE to a folder on "
                "another disk",
                hub->name->repository, size_format(need).text, hub->cache.text, size_format(room).text);
}

static void *work(void *context) {
    struct download_queue *queue = context;
    for (size_t i; (i = queue->next++) < queue->tasks.count && !queue->hub->failed;) {
        const struct download_task *task = (const struct download_task *)queue->tasks.items + i;
        struct error error;
        if (!blob_download(queue->hub, task->file, task->resumed, &queue->transfers, &error) &&
            !atomic_exchange(&queue->hub->failed, true))
            *queue->error = error;
    }
    queue->transfers.spare_jobs++;
    return NULL;
}

static void show_until_over(struct download_queue *queue, pthread_t thread, struct progress_bar *bar) {
    for (;;) {
        const struct transfers *transfers = &queue->transfers;
        progress_bar_show(bar,
                          transfers->checking       ? "checking the earlier part"
                          : transfers->kept_waiting ? "waiting for another download"
                          : transfers->headers_only ? "reading the headers"
                                                    : "pulling",
                          transfers->done, transfers->headers_only ? 0 : queue->total);
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += 100000000;
        until = (struct timespec){until.tv_sec + until.tv_nsec / 1000000000, until.tv_nsec % 1000000000};
        if (pthread_timedjoin_np(thread, NULL, &until) != ETIMEDOUT) return;
    }
}

static bool run_tasks(struct download_queue *queue) {
    pthread_t threads[MAX_JOBS];
    if (!queue->tasks.count) return true;
    int jobs = queue->hub->options->jobs, files = (int)MIN((size_t)jobs, queue->tasks.count), started = 0, cause = 0;
    queue->transfers.spare_jobs = jobs - files;
    while (started < files && !(cause = pthread_create(&threads[started], NULL, work, queue))) started++;
    if (!started) return fail(queue->error, "cannot start a thread: %s", strerror(cause));
    struct progress_bar bar = {0};
    for (int i = 0; i < started; i++) show_until_over(queue, threads[i], &bar);
    progress_bar_clear(&bar);
    if (queue->hub->failed && queue->transfers.done >= MIB)
        log_info("%s of %s is kept; the same command goes on from there", size_format(queue->transfers.done).text,
                 size_format(queue->total).text);
    return !queue->hub->failed;
}

static void announce(const struct download_queue *queue) {
    log_info("pulling %s: %zu file%s, %s%s", queue->hub->name->repository, queue->tasks.count,
             queue->tasks.count == 1 ? "" : "s", size_format(queue->total).text,
             queue->resumed ? path_of(", of which %s is here", size_format(queue->resumed).text).text : "");
}

/* The weights are linked last, so that a snapshot that has them has all the rest. */
static bool link_wanted(const struct hub *hub, bool weights, struct error *error) {
    for (size_t i = 0; i < hub->files.count; i++) {
        const struct hub_file *file = hub_file_at(hub, i);
        bool of_folder = has_suffix(file->path, ".safetensors") || has_suffix(file->path, ".bin");
        if (file->wanted && of_folder == weights && !cache_link(hub, file, error)) return false;
    }
    return true;
}

/* A sidecar cannot run by itself, and is only ever chosen by its full name. */
static bool check_first(struct download_queue *queue) {
    struct hub *hub = queue->hub;
    if (!queue->has_weights || hub->options->force ||
        (hub->first && gguf_role_of(hub->first->path) == GGUF_ROLE_SIDECAR))
        return true;
    bool only_mtp = queue->tasks.count == 1 && ((const struct download_task *)queue->tasks.items)->file == hub->mtp;
    queue->transfers.headers_only = true;
    bool ok = run_tasks(queue) && check_model(hub, only_mtp, queue->error) && list_tasks(queue);
    queue->transfers.headers_only = false;
    return ok;
}

bool download_wanted(struct hub *hub, bool quiet, struct error *error) {
    struct download_queue queue = {.hub = hub, .error = error};
    bool ok = list_tasks(&queue);
    if (ok && queue.tasks.count) {
        if (!quiet) announce(&queue);
        ok = cache_prepare(hub, error) && check_first(&queue) && check_room(&queue) && run_tasks(&queue);
    } else if (ok && !quiet) {
        log_info("%s is up to date", hub->name->repository);
    }
    free(queue.tasks.items);
    return ok && link_wanted(hub, false, error) && link_wanted(hub, true, error);
}
