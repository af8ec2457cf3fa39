/* kmoe cache: shows or clears the KV cache in a daemon's memory, and in the folder of kmoed --cache-dir. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/local/process.h"
#include "client/cli/places.h"
#include "client/cli/status_text.h"
#include "client/lib/connection.h"
#include "proto/support/cache_folder.h"
#include "proto/support/clock.h"
#include "proto/support/size.h"

enum { CLEAR_SECONDS = 120, POLL_MILLISECONDS = 10 };

struct cache_options {
    bool clear;
};

struct folder_tally {
    int descriptor;
    bool clear;
    int64_t records, bytes;
};

/* A daemon may remove a file at any moment. One that it is writing is removed too, and that write then fails. */
static bool tally_file(void *context, const char *name, const struct record_file *file) {
    struct folder_tally *tally = context;
    tally->records += !file->partial;
    tally->bytes += file->bytes;
    return !tally->clear || unlinkat(tally->descriptor, name, 0) == 0 || errno == ENOENT;
}

static bool visit_folder(const char *folder, bool clear, struct error *error) {
    struct path path = path_of("%s/" CACHE_SUBFOLDER, folder);
    struct folder_tally tally = {open(path.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC), .clear = clear};
    bool ok = tally.descriptor >= 0 && cache_folder_list(tally.descriptor, tally_file, &tally);
    int cause = errno;
    if (tally.descriptor >= 0) close(tally.descriptor);
    if (!ok && cause == ENOENT)
        return fail(error, "%s holds no KV cache; name the folder that kmoed has as --cache-dir", folder);
    if (!ok)
        return fail(error, "cannot %s %s: %s%s", clear ? "clear" : "read", path.text, strerror(cause),
                    cause == EACCES ? "; run this as the daemon's user, or with sudo" : "");
    printf("folder   %s: %s%" PRId64 " records, %s\n", folder, clear ? "removed " : "", tally.records,
           size_format(tally.bytes).text);
    return true;
}

/* Memory goes first, or the daemon could write its records again. */
static bool clear_memory(const struct invocation *call) {
    Kmoe__ClearCacheRequest body = KMOE__CLEAR_CACHE_REQUEST__INIT;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_CLEAR_CACHE;
    request.clear_cache = &body;
    Kmoe__Reply *reply = NULL;
    const Kmoe__Status *status = NULL;
    enum kmoe_result result = connection_ask(call->client, &request, KMOE__REPLY__BODY_STATUS, &reply);
    kmoe__reply__free_unpacked(reply, NULL);
    for (double deadline = clock_seconds() + CLEAR_SECONDS;
         !result && !(result = connection_status(call->client, &status)) && status->cache && status->cache->clearing;
         result = connection_pause(call->client, POLL_MILLISECONDS))
        if (clock_seconds() > deadline)
            return fail(call->error, "the daemon has not cleared its memory in %d seconds; its disk may have stalled",
                        CLEAR_SECONDS);
    if (result) return fail(call->error, "cannot clear the daemon's memory: %s", kmoe_message(call->client));
    printf("memory   cleared%s\n", status->queue && status->queue->running
                                       ? ", but for the conversations of running requests, which will be kept again"
                                       : "");
    return true;
}

static bool is_local(const struct invocation *call, struct endpoint *endpoint) {
    return locate_daemon(call->client, endpoint) == ENDPOINT_LIVE && listener_pid(endpoint->text) > 0;
}

static bool daemon_has_folder(const struct invocation *call, const char *folder) {
    const Kmoe__Status *status;
    struct endpoint endpoint;
    struct stat named, own;
    return is_local(call, &endpoint) && !connection_status(call->client, &status) && status->cache_folder &&
           stat(folder, &named) == 0 && stat(status->cache_folder->path, &own) == 0 && named.st_dev == own.st_dev &&
           named.st_ino == own.st_ino;
}

static bool visit_named_folder(const struct invocation *call, const char *folder, bool clear) {
    return (!clear || !daemon_has_folder(call, folder) || clear_memory(call)) &&
           visit_folder(folder, clear, call->error);
}

static void print_cache(const Kmoe__Status *status) {
    const Kmoe__Cache *cache = status->cache;
    if (cache)
        printf("memory   %" PRIu64 " tokens kept in the KV pool, and %s in the RAM tier\n", cache->kept_tokens,
               size_format((int64_t)cache->ram_bytes).text);
    if (status->cache_folder)
        status_print_cache_folder(status->cache_folder, NULL);
    else
        puts("folder   none: the daemon has no --cache-dir. For an earlier daemon's, run \"kmoe cache DIR\"");
}

static bool visit_daemon(const struct invocation *call, bool clear) {
    const Kmoe__Status *status;
    struct endpoint endpoint;
    if (connection_status(call->client, &status))
        return fail(call->error, "%s. With no daemon, name the folder: kmoe cache DIR", kmoe_message(call->client));
    if (!clear) return print_cache(status), true;
    if (!status->cache_folder) return clear_memory(call);
    struct path folder = path_of("%s", status->cache_folder->path);
    if (!clear_memory(call)) return false;
    if (is_local(call, &endpoint)) return visit_folder(folder.text, true, call->error);
    return fail(call->error,
                "the daemon at %s may be on another machine or in a container, so its folder is left; where it runs, "
                "use \"kmoe cache --clear %s\"",
                endpoint.text, folder.text);
}

static int run_cache(const struct invocation *call) {
    const struct cache_options *options = call->options;
    bool ok = call->operand_count ? visit_named_folder(call, call->operands[0], options->clear)
                                  : visit_daemon(call, options->clear);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command cache_command = {
    .name = "cache",
    .synopsis = "[--clear] [DIR]",
    .summary = "Show or clear the KV cache: the daemon's, in memory and on disk, or that in DIR",
    .options = (const struct option_spec[]){{"clear", OPTION_FLAG, offsetof(struct cache_options, clear),
                                             .help = "Forget every conversation but those of running requests"},
                                            {0}},
    .options_size = sizeof(struct cache_options),
    .max_operands = 1,
    .run = run_cache,
};
