/* kmoe doctor: runs the checks, of which the daemon's socket and the cache's disk are here. */
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/doctor/findings.h"
#include "client/cli/hub/hub.h"
#include "client/cli/local/process.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "proto/support/size.h"

#define ANSWER_SECONDS 3.0
/* Qwen3-30B-A3B in Q4_K_M, among the smallest models that kmoe is meant for, is a little less. */
#define LITTLE_ROOM (20 * GIB)

struct doctor_options {
    char *root;
};

static void describe_daemon(struct doctor *doctor, const Kmoe__Status *status, const char *endpoint) {
    if (strcmp(status->daemon_version, KMOE_VERSION) != 0)
        finding(doctor, VERDICT_CHANGE, "daemon",
                "it is version %s, and kmoe is " KMOE_VERSION "; end it with %s, and start it again",
                excerpt(status->daemon_version).text, how_to_stop(doctor->client).text);
    if (*status->fault) {
        finding(doctor, VERDICT_FAULT, "daemon", "%s", status->fault);
        return;
    }
    finding(doctor, VERDICT_OK, "daemon", "%s %s at %s",
            status->state == KMOE__STATUS__STATE__READY ? "serves" : "is loading",
            status->model ? excerpt(status->model->name).text : "a model", endpoint);
}

static void check_daemon(struct doctor *doctor) {
    struct endpoint endpoint;
    enum endpoint_state state = locate_daemon(doctor->client, &endpoint);
    const Kmoe__Status *status;
    if (doctor->client->silence_limit > ANSWER_SECONDS) kmoe_set_silence_limit(doctor->client, ANSWER_SECONDS);
    if (state == ENDPOINT_ABSENT) {
        finding(doctor, VERDICT_NOTE, "daemon", "none is running at %s. To start one", endpoint.text);
        remedy("kmoe run MODEL");
    } else if (state == ENDPOINT_DENIED) {
        finding(doctor, VERDICT_FAULT, "daemon", "you may not use its socket, %s. Join its group, and log in again",
                endpoint_path(endpoint.text));
        remedy("sudo usermod -aG kmoe \"$USER\"");
    } else if (connection_status(doctor->client, &status)) {
        finding(doctor, VERDICT_FAULT, "daemon", "%s", kmoe_message(doctor->client));
        if (state == ENDPOINT_LIVE) remedy("kmoe --connect %s stop --force", endpoint.text);
    } else {
        describe_daemon(doctor, status, endpoint.text);
    }
}

/* NULL for a disk that loads well. A partition's queue is its parent's. */
static const char *drawback_of(const struct doctor *doctor, const struct statfs *disk, dev_t device) {
    if (disk->f_type == TMPFS_MAGIC) return "it is in memory, so a loaded model takes its size twice";
    if (disk->f_type == NFS_SUPER_MAGIC || disk->f_type == SMB2_SUPER_MAGIC || disk->f_type == CIFS_SUPER_MAGIC ||
        disk->f_type == V9FS_MAGIC)
        return "it is a network share, which each start reads the whole model from";
    struct path block = path_of("sys/dev/block/%u:%u", major(device), minor(device));
    const char *queue = exists(doctor, path_of("%s/partition", block.text).text) ? "../queue" : "queue";
    bool spins = read_number(doctor, path_of("%s/%s/rotational", block.text, queue).text, NULL, 0) == 1;
    /* A virtual disk says that it spins, whatever is behind it. */
    if (spins && !has_word(read_line(doctor, "proc/cpuinfo", "flags").text, "hypervisor"))
        return "it is a spinning disk, from which a large model takes many minutes to load";
    return NULL;
}

static void check_cache(struct doctor *doctor) {
    struct path cache = hub_cache_folder(), nearest = cache;
    struct stat info;
    while (stat(nearest.text, &info) && strlen(nearest.text) > 1) nearest = path_folder(nearest.text);
    struct statfs disk;
    if (!S_ISDIR(info.st_mode) || access(nearest.text, W_OK) || statfs(nearest.text, &disk)) {
        finding(doctor, VERDICT_FAULT, "cache", "you cannot make files in %s, so nothing can be pulled", nearest.text);
        remedy("export HF_HUB_CACHE=/FOLDER/OF/YOURS");
        return;
    }
    int64_t room = (int64_t)(disk.f_bavail * disk.f_frsize);
    const char *drawback = drawback_of(doctor, &disk, info.st_dev);
    if (!drawback && room < LITTLE_ROOM) drawback = "that holds only a small model";
    finding(doctor, drawback ? VERDICT_NOTE : VERDICT_OK, "cache", "%s has %s free%s%s", cache.text,
            size_format(room).text, drawback ? "; " : "", drawback ? drawback : "");
    if (drawback) remedy("export HF_HUB_CACHE=/FOLDER/ON/A/LARGE/SSD");
}

static int run_doctor(const struct invocation *call) {
    const struct doctor_options *options = call->options;
    struct doctor doctor = {options->root ? options->root : "", !options->root, .client = call->client};
    if (!exists(&doctor, "proc/meminfo")) {
        error_set(call->error, "cannot read %s/proc/meminfo; %s", doctor.root,
                  options->root ? "--root takes a folder that holds proc and sys" : "mount /proc");
        return EXIT_FAILURE;
    }
    check_processor(&doctor);
    check_memory(&doctor);
    check_limits(&doctor);
    check_gpus(&doctor);
    check_daemon(&doctor);
    check_cache(&doctor);
    if (doctor.changes)
        printf("\n%d change%s would help. Settings in /sys and from sysctl last until the next boot.\n", doctor.changes,
               doctor.changes == 1 ? "" : "s");
    else if (!doctor.faults)
        puts("\nNothing needs to change.");
    if (!doctor.faults) return EXIT_SUCCESS;
    fflush(stdout);
    error_set(call->error, "%d fault%s found; see above", doctor.faults, doctor.faults == 1 ? " was" : "s were");
    return EXIT_FAILURE;
}

const struct command doctor_command = {
    .name = "doctor",
    .synopsis = "[--root DIR]",
    .summary = "Check this machine for kmoed, and say what to change",
    .options = (const struct option_spec[]){{"root", OPTION_PATH, offsetof(struct doctor_options, root), "DIR",
                                             .help = "Judge a copy of another machine's /proc and /sys, under DIR"},
                                            {0}},
    .options_size = sizeof(struct doctor_options),
    .run = run_doctor,
};
