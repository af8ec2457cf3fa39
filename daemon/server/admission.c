/* Limits connections, by standing in for accept4.
 *
 * libzmq has no such limit and no hook before it accepts. Out of descriptors, it aborts on an ipc socket and spins on
 * a TCP one. The kernel always gives the lowest free descriptor, so connections that stay below some number leave all
 * those above it to the daemon, and nothing needs counting. */
#include "daemon/server/admission.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/server/access.h"
#include "proto/support/clock.h"
#include "proto/support/endpoint.h"
#include "proto/support/log.h"

enum { MAX_DESCRIPTORS = 32768, RESERVED_DESCRIPTORS = 64 };

#define FIRST_REQUEST_SECONDS 1.0
#define WARNING_SECONDS 10.0

struct guarded_endpoint {
    int port; /* 0 for ipc */
    bool needs_keys;
    struct endpoint endpoint;
};

/* But for `silent`, only ZeroMQ's I/O thread uses it. That thread also does all the closing. */
struct accepted_connection {
    atomic_bool silent; /* no request has come */
    const struct guarded_endpoint *endpoint;
    uint64_t cookie; /* tells whether the descriptor is still this socket */
    double since;
};

static struct guarded_endpoint endpoints[MAX_ENDPOINTS];
static atomic_int endpoint_count;
static struct accepted_connection connections[MAX_DESCRIPTORS];
static int descriptor_limit;
static atomic_int ceiling; /* connections have descriptors below it */

void admission_start(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, MAX_DESCRIPTORS));
    setrlimit(RLIMIT_NOFILE, &limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    descriptor_limit = (int)MIN(limit.rlim_cur, MAX_DESCRIPTORS);
    ceiling = descriptor_limit / 2;
    endpoint_count = 0;
}

void admission_guard(const char *endpoint, bool needs_keys) {
    struct guarded_endpoint *guarded = &endpoints[endpoint_count];
    guarded->port = endpoint_path(endpoint) ? 0 : (int)strtol(strrchr(endpoint, ':') + 1, NULL, 10);
    guarded->needs_keys = needs_keys;
    strncpy(guarded->endpoint.text, endpoint, sizeof guarded->endpoint.text - 1);
    endpoint_count++;
}

void admission_set_ready(void) {
    ceiling = MAX(descriptor_limit - RESERVED_DESCRIPTORS, descriptor_limit / 2);
}

void admission_note_request(int descriptor) {
    if (descriptor >= 0 && descriptor < MAX_DESCRIPTORS) connections[descriptor].silent = false;
}

/* NULL for another library's socket, such as MPI's. */
static const struct guarded_endpoint *find_endpoint(int listener) {
    union {
        struct sockaddr any;
        struct sockaddr_un ipc;
        struct sockaddr_in tcp; /* IPv6 has its port in the same place */
    } name = {.ipc = {0}};
    if (getsockname(listener, &name.any, &(socklen_t){sizeof name}) != 0) return NULL;
    for (int i = 0; i < endpoint_count; i++) {
        const char *path = endpoint_path(endpoints[i].endpoint.text);
        if (name.any.sa_family == AF_UNIX ? path && strncmp(path, name.ipc.sun_path, sizeof name.ipc.sun_path) == 0
                                          : endpoints[i].port == ntohs(name.tcp.sin_port))
            return &endpoints[i];
    }
    return NULL;
}

/* TCP leaves a quarter to ipc, whose endpoints come first. */
static int ceiling_of(const struct guarded_endpoint *endpoint) {
    return endpoint->port && !endpoints[0].port ? ceiling / 4 * 3 : ceiling;
}

static uint64_t cookie_of(int descriptor) {
    uint64_t cookie = 0;
    getsockopt(descriptor, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie});
    return cookie;
}

/* Shuts down the oldest connection below `end` that has sent no request. One that has shown no key gets no time of
 * grace, or a stream of such would keep out those who have one. */
static bool evict_silent(int end) {
    double now = clock_seconds();
    for (;;) {
        struct accepted_connection *oldest = NULL;
        for (struct accepted_connection *c = connections; c < connections + end; c++)
            if (c->silent && (c->endpoint->needs_keys || now - c->since >= FIRST_REQUEST_SECONDS) &&
                (!oldest || c->since < oldest->since))
                oldest = c;
        if (!oldest) return false;
        oldest->silent = false;
        int descriptor = (int)(oldest - connections);
        if (cookie_of(descriptor) == oldest->cookie && shutdown(descriptor, SHUT_RDWR) == 0) return true;
    }
}

static bool has_free_descriptor(int listener, int end) {
    int lowest = fcntl(listener, F_DUPFD_CLOEXEC, 0);
    if (lowest >= 0) close(lowest);
    return lowest >= 0 && lowest < end;
}

static void warn_full(void) {
    static double next_warning;
    if (clock_seconds() < next_warning) return;
    next_warning = clock_seconds() + WARNING_SECONDS;
    log_warning("connections are being refused, as they fill the limit of %d open files%s", descriptor_limit,
                descriptor_limit < MAX_DESCRIPTORS ? "; raise it with \"ulimit -Hn\" or LimitNOFILE=" : "");
}

/* For libzmq, EAGAIN means that there is nothing to accept. It tries again after it has closed an evicted connection.
 */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int accept4(int listener, __SOCKADDR_ARG address, socklen_t *size, int flags) {
    const struct guarded_endpoint *endpoint = find_endpoint(listener);
    if (!endpoint) return (int)syscall(SYS_accept4, listener, address, size, flags);
    int end = ceiling_of(endpoint);
    if (has_free_descriptor(listener, end) || !evict_silent(end)) {
        int descriptor = (int)syscall(SYS_accept4, listener, address, size, flags);
        if (descriptor >= 0 && descriptor < end) {
            struct accepted_connection *connection = &connections[descriptor];
            connection->endpoint = endpoint;
            connection->cookie = cookie_of(descriptor);
            connection->since = clock_seconds();
            connection->silent = true;
            return descriptor;
        }
        if (descriptor >= 0) {
            close(descriptor);
            warn_full();
        }
    }
    errno = EAGAIN;
    return -1;
}
