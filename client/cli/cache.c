/* kmoe cache: shows or clears the folder of kmoed --cache-dir. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/local/process.h"
#include "client/cli/places.h"
#include "client/cli/status_text.h"
#include "client/lib/connection.h"
#include "proto/support/cache_folder.h"
#include "proto/support/size.h"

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

static bool visit_daemons_folder(const struct invocation *call, bool clear) {
    const Kmoe__Status *status;
    if (connection_status(call->client, &status))
        return fail(call->error, "%s. With no daemon, name the folder: kmoe cache DIR", kmoe_message(call->client));
    if (!status->cache_folder)
        return fail(call->error, "the daemon has no --cache-dir; for an earlier daemon's, run \"kmoe cache DIR\"");
    if (!clear) {
        status_print_cache_folder(status->cache_folder, NULL);
        return true;
    }
    struct endpoint endpoint;
    if (locate_daemon(call->client, &endpoint) != ENDPOINT_LIVE || listener_pid(endpoint.text) <= 0)
        return fail(call->error,
                    "the daemon at %s may be on another machine or in a container; where it runs, use \"kmoe cache "
                    "--clear %s\"",
                    endpoint.text, status->cache_folder->path);
    return visit_folder(status->cache_folder->path, true, call->error);
}

static int run_cache(const struct invocation *call) {
    const struct cache_options *options = call->options;
    bool ok = call->operand_count ? visit_folder(call->operands[0], options->clear, call->error)
                                  : visit_daemons_folder(call, options->clear);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command cache_command = {
    .name = "cache",
    .synopsis = "[--clear] [DIR]",
    .summary = "Show or clear the KV cache on disk: the daemon's --cache-dir, or DIR",
    .options = (const struct option_spec[]){{"clear", OPTION_FLAG, offsetof(struct cache_options, clear),
                                             .help = "Remove its records, even while a daemon uses it"},
                                            {0}},
    .options_size = sizeof(struct cache_options),
    .max_operands = 1,
    .run = run_cache,
};
