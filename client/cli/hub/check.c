/* Asks "kmoed --plan" whether a model would run here, before its weights are downloaded.
 *
 * kmoed gets a temporary folder of links: to the files that are whole, and for each other file of weights to a memfd of
 * its full size, which holds its header and then a hole. They lie as in a snapshot of the cache, which tells kmoed that
 * they are from one repository. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <json.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/hub/session.h"
#include "client/cli/local/spawn.h"
#include "client/cli/terminal.h"
#include "proto/support/cgroup.h"
#include "proto/support/json.h"
#include "proto/support/log.h"
#include "proto/support/refusals.h"

#define UNCHECKED "cannot tell before the download whether kmoed can run this model"

struct stand_in {
    struct path top, snapshot, model;
    struct array descriptors; /* of int: the memfds, which kmoed inherits */
    const char *unreadable;   /* the first file whose header is, or NULL */
    bool mtp_unreadable;      /* the MTP file's, which does not count for `unreadable` */
};

/* A file whose header cannot be read is left empty. */
static bool fill_memfd(const struct hub *hub, const struct hub_file *file, struct stand_in *stand_in, int memfd) {
    bool whole = cache_has(hub, file);
    int source =
        open(whole ? cache_whole_file(hub, file).text : cache_blob(hub, file, PARTIAL).text, O_RDONLY | O_CLOEXEC);
    struct array bytes = {0};
    int64_t length = source < 0 ? -1 : header_read(source, file, &bytes);
    bool readable = length >= 0 && (size_t)length <= bytes.count;
    if (file == hub->mtp) stand_in->mtp_unreadable = !readable;
    if (file != hub->mtp && !readable && !stand_in->unreadable) stand_in->unreadable = file->path;
    bool ok = !readable || (write(memfd, bytes.items, (size_t)length) == length && !ftruncate(memfd, file->size) &&
                            header_write_tables(memfd, file, (struct span){bytes.items, (size_t)length}));
    free(bytes.items);
    if (source >= 0) close(source);
    return ok;
}

static bool add_file(const struct hub *hub, const struct hub_file *file, struct stand_in *stand_in,
                     struct error *error) {
    struct path link = path_of("%s/%s/%s", stand_in->snapshot.text, hub->name->repository, file->path);
    struct path target = cache_whole_file(hub, file);
    if (!make_parents(link.text, 0700, error)) return false;
    bool ok = true;
    if (hub_file_is_weights(file)) {
        if (!array_reserve(&stand_in->descriptors, 1, sizeof(int), error)) return false;
        int memfd = memfd_create("header", 0);
        if (memfd >= 0) ((int *)stand_in->descriptors.items)[stand_in->descriptors.count++] = memfd;
        ok = memfd >= 0 && fill_memfd(hub, file, stand_in, memfd);
        target = path_of("/proc/self/fd/%d", memfd);
    }
    return (ok && !symlink(target.text, link.text)) || fail(error, "cannot make %s: %s", link.text, strerror(errno));
}

static bool make_stand_in(const struct hub *hub, struct stand_in *stand_in, struct error *error) {
    struct path top = path_of("%s/kmoe-XXXXXX", variable("TMPDIR") ? variable("TMPDIR") : P_tmpdir);
    if (!mkdtemp(top.text)) return fail(error, "cannot make %s: %s", top.text, strerror(errno));
    stand_in->top = top;
    if (!realpath(stand_in->top.text, top.text)) return fail(error, "cannot open %s: %s", top.text, strerror(errno));
    stand_in->snapshot = path_of("%s/%s/snapshots/%s", top.text, hub->name->folder, hub->commit);
    stand_in->model = path_of("%s/%s%s%s", stand_in->snapshot.text, hub->name->repository, hub->first ? "/" : "",
                              hub->first ? hub->first->path : "");
    for (size_t i = 0; i < hub->files.count; i++)
        if (hub_file_at(hub, i)->wanted && !add_file(hub, hub_file_at(hub, i), stand_in, error)) return false;
    return true;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

static void remove_stand_in(struct stand_in *stand_in) {
    for (size_t i = 0; i < stand_in->descriptors.count; i++) close(((int *)stand_in->descriptors.items)[i]);
    free(stand_in->descriptors.items);
    if (*stand_in->top.text) nftw(stand_in->top.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

struct plan_verdict {
    bool runs;
    bool planned;       /* it got as far as a plan, so only memory can be lacking */
    bool takes_mtp;     /* the repository's MTP file */
    struct error words; /* the end of kmoed's log, with the files named as the hub names them */
};

static void read_words(int log, const struct stand_in *stand_in, struct error *words) {
    size_t room = sizeof words->message - 1024; /* which leaves some for the remedy */
    off_t start = MAX(0, lseek(log, 0, SEEK_END) - (off_t)room);
    ssize_t length = MAX(0, pread(log, words->message, room, start));
    while (length && words->message[length - 1] == '\n') length--;
    words->message[length] = '\0';
    size_t top = strlen(stand_in->snapshot.text) + 1;
    for (char *at; (at = strstr(words->message, path_of("%s/", stand_in->snapshot.text).text));)
        memmove(at, at + top, strlen(at + top) + 1);
    for (char *at = words->message; *at; at++)
        if ((uint8_t)*at < ' ' && *at != '\n') *at = '?';
}

static bool takes_mtp(int plan, const struct stand_in *stand_in) {
    struct json_object *root = lseek(plan, 0, SEEK_SET) ? NULL : json_object_from_fd(plan);
    bool takes = strstr(json_string_or(root, "draft_model", ""), stand_in->snapshot.text);
    json_object_put(root);
    return takes;
}

/* False if kmoed gave no verdict. */
static bool ask_kmoed(const struct stand_in *stand_in, char *const *flags, struct plan_verdict *verdict,
                      struct error *error) {
    const char *own[] = {"--plan", "--json", "--model", stand_in->model.text, NULL};
    int plan = memfd_create("plan", MFD_CLOEXEC), log = memfd_create("log", MFD_CLOEXEC), status = 0;
    pid_t pid;
    bool ok = ((plan >= 0 && log >= 0) || fail(error, "cannot make a memfd: %s", strerror(errno))) &&
              spawn_kmoed(own, flags, plan, log, false, &pid, error);
    while (ok && waitpid(pid, &status, 0) < 0)
        if (errno != EINTR) ok = fail(error, "cannot wait for kmoed: %s", strerror(errno));
    ok = ok && ((WIFEXITED(status) && WEXITSTATUS(status) <= 2) || fail(error, "kmoed --plan did not finish"));
    if (ok) {
        *verdict = (struct plan_verdict){.runs = !status, .planned = lseek(plan, 0, SEEK_END) > 0};
        verdict->takes_mtp = takes_mtp(plan, stand_in);
        read_words(log, stand_in, &verdict->words);
    }
    if (plan >= 0) close(plan);
    if (log >= 0) close(log);
    return ok;
}

/* A plan counts the memory that is free, and a daemon that will be stopped may hold most of it. */
static bool fits_when_idle(const struct stand_in *stand_in) {
    struct sysinfo machine;
    if (sysinfo(&machine)) return false;
    int64_t total = MIN((int64_t)(machine.totalram * machine.mem_unit), cgroup_read_limits("").memory_limit);
    struct path ram = path_of("--ram=%lld", (long long)total);
    struct plan_verdict verdict;
    struct error ignored;
    return ask_kmoed(stand_in, (char *[]){ram.text, NULL}, &verdict, &ignored) && verdict.runs;
}

/* With a header missing, kmoed finds fault with any model, and only its verdict on the architecture counts. */
static bool judge(const struct hub *hub, const struct stand_in *stand_in, const struct plan_verdict *verdict,
                  struct error *error) {
    if (verdict->runs) return true;
    if (strstr(verdict->words.message, ONLY_A_DRAFTER)) {
        log_info("%s is a drafter; give it to kmoed with --draft-model", hub->name->repository);
        return true;
    }
    if (stand_in->unreadable && !strstr(verdict->words.message, UNKNOWN_ARCHITECTURE)) {
        log_warning(UNCHECKED ": the header of %s cannot be read", stand_in->unreadable);
        return true;
    }
    if (verdict->planned && !hub->options->daemon_flags && fits_when_idle(stand_in)) {
        log_warning("%s needs more memory than is free now", hub->name->repository);
        return true;
    }
    return fail(error, "%s %s, so its weights were not downloaded; --force downloads them all the same%s\n%s",
                hub->name->repository, verdict->planned ? "does not fit this machine" : "cannot run here",
                verdict->planned && hub->options->daemon_flags ? ", and options for kmoed go after --" : "",
                verdict->words.message);
}

bool check_model(struct hub *hub, bool only_mtp, struct error *error) {
    struct stand_in stand_in = {0};
    struct plan_verdict verdict;
    bool asked =
        make_stand_in(hub, &stand_in, error) && ask_kmoed(&stand_in, hub->options->daemon_flags, &verdict, error);
    bool ok = !hub->interrupted() || fail(error, "interrupted");
    if (ok && !asked) log_warning(UNCHECKED ": %s", error->message);
    ok = ok && (!asked || only_mtp || judge(hub, &stand_in, &verdict, error));
    if (ok && asked && verdict.planned && hub->mtp && !stand_in.mtp_unreadable && !verdict.takes_mtp) {
        log_info("%s is left out, as kmoed would not use it with this model", hub->mtp->path);
        forgo_mtp(hub);
    }
    remove_stand_in(&stand_in);
    return ok;
}
