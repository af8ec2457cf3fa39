/* kmoe doctor on what a process may do here: lock memory against swap, open files, and use io_uring. */
#include <errno.h>
#include <linux/capability.h>
#include <linux/io_uring.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cli/doctor/findings.h"
#include "proto/support/size.h"

/* Each client is a descriptor, and --max-requests is 1024 unless told otherwise. */
enum { USUAL_FILES = 1024, AMPLE_FILES = 4096 };

struct limit {
    int64_t soft, hard;
};

static int64_t next_limit(char **text) {
    char *word = *text + strspn(*text, " ");
    int64_t number = strtoll(word, text, 10);
    if (*text != word) return number;
    *text = strchrnul(word, ' ');
    return INT64_MAX;
}

static struct limit read_limit(const struct doctor *doctor, const char *name) {
    struct file_line line = read_line(doctor, "proc/self/limits", name);
    char *at = line.text;
    int64_t soft = next_limit(&at);
    return (struct limit){soft, next_limit(&at)};
}

static void check_locking(struct doctor *doctor) {
    int64_t swap = read_number(doctor, "proc/meminfo", "SwapTotal:", 0) * KIB;
    int64_t memory = read_number(doctor, "proc/meminfo", "MemTotal:", 0) * KIB;
    struct limit limit = read_limit(doctor, "Max locked memory");
    bool privileged = strtoull(read_line(doctor, "proc/self/status", "CapEff").text, NULL, 16) >> CAP_IPC_LOCK & 1;
    if (!swap) {
        finding(doctor, VERDICT_OK, "swap", "none, so the weights stay in memory without being locked");
    } else if (privileged || limit.soft >= memory) {
        finding(doctor, VERDICT_OK, "swap", "%s, and the weights can be locked out of it", size_format(swap).text);
    } else {
        finding(doctor, VERDICT_CHANGE, "swap",
                "%s, and only %s of memory may be locked, so the weights can be swapped out. The system's service has "
                "no such limit. For a daemon that you start, raise it%s",
                size_format(swap).text, size_format(limit.soft).text, limit.hard < memory ? " and log in again" : "");
        if (limit.hard < memory)
            remedy("echo \"$USER - memlock unlimited\" | sudo tee /etc/security/limits.d/kmoe.conf");
        else
            remedy("ulimit -l hard");
    }
}

static void check_files(struct doctor *doctor) {
    struct limit limit = read_limit(doctor, "Max open files");
    if (limit.soft >= USUAL_FILES) {
        finding(doctor, VERDICT_OK, "open files", "%s for kmoed, which raises its own limit; each client takes one",
                limit.hard == INT64_MAX ? "no limit" : path_of("%lld", (long long)limit.hard).text);
        return;
    }
    finding(doctor, VERDICT_CHANGE, "open files",
            "only %lld, and each connection takes one at both ends; kmoed raises its own limit%s",
            (long long)limit.soft, limit.hard < USUAL_FILES ? ", but too little" : "");
    if (limit.hard >= AMPLE_FILES)
        remedy("ulimit -n %d", AMPLE_FILES);
    else
        remedy("sudo prlimit --pid $$ --nofile=%d", AMPLE_FILES);
}

/* 0 or an errno. */
static int try_ring(void) {
    long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    if (ring < 0) return errno;
    close((int)ring);
    return 0;
}

static void check_ring(struct doctor *doctor) {
    bool disabled = read_number(doctor, "proc/sys/kernel/io_uring_disabled", NULL, 0) != 0;
    int cause = doctor->live ? try_ring() : disabled ? EPERM : 0;
    if (!cause) {
        finding(doctor, VERDICT_OK, "io_uring", "available");
    } else if (disabled) {
        finding(doctor, VERDICT_CHANGE, "io_uring", "switched off, so loading uses pread, which is slower");
        remedy("sudo sysctl kernel.io_uring_disabled=0");
    } else {
        finding(doctor, VERDICT_NOTE, "io_uring",
                "not available (%s), so loading uses pread, which is slower. In a container, allow io_uring_setup, "
                "io_uring_enter and io_uring_register in its seccomp profile",
                strerror(cause));
        remedy("docker run --security-opt seccomp=PROFILE.json ...");
    }
}

void check_limits(struct doctor *doctor) {
    check_locking(doctor);
    check_files(doctor);
    check_ring(doctor);
}
