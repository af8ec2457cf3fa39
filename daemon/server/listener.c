/* Binding a socket to an endpoint that only the right people can reach, and that no other daemon has. */
#include "daemon/server/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <zmq.h>

/* The lock's file stays behind: removing it would let two daemons lock two files of one name. */
static bool take_lock(struct listener *listener, const char *path, struct error *error) {
    struct lock_path file = endpoint_lock_path(path);
    const char *name = file.text;
    int lock = open(name, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock < 0) return fail(error, "cannot make %s: %s; choose another place with --listen", name, strerror(errno));
    int cause = flock(lock, LOCK_EX | LOCK_NB) ? errno : 0;
    if (!cause && endpoint_probe(listener->endpoint.text) == ENDPOINT_ABSENT) {
        listener->lock = lock;
        endpoint_mark_stopped(listener->endpoint.text, false);
        return true;
    }
    close(lock);
    if (cause == EWOULDBLOCK) return fail(error, "another kmoed is there; stop it, or give this one another --listen");
    if (cause) return fail(error, "cannot lock %s: %s; choose another place with --listen", name, strerror(cause));
    return fail(error, "that socket is another program's; choose another with --listen");
}

/* ZeroMQ unlinks whatever is at the path, so this makes sure that it is at most a dead socket. */
static bool claim_ipc(struct listener *listener, const char *path, struct error *error) {
    if (!*path || *path == '*') return fail(error, "name the socket's file, as in ipc:///tmp/kmoed.sock");
    if (*path == '@') return fail(error, "any user can reach an abstract socket; name a file instead");
    size_t max = sizeof((struct sockaddr_un *)NULL)->sun_path - 1;
    if (strlen(path) > max)
        return fail(error, "the path has %zu bytes, and a socket's may have %zu; choose a shorter one with --listen",
                    strlen(path), max);
    struct stat info;
    if (!lstat(path, &info) && !S_ISSOCK(info.st_mode))
        return fail(error, "%s exists and is not a socket; choose another path", path);
    return take_lock(listener, path, error);
}

static bool is_port(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return !strcmp(text, "*") || (digits && !text[digits] && strtol(text, NULL, 10) <= UINT16_MAX);
}

/* Rewrites the endpoint with its address in digits, so that ZeroMQ binds just what was checked. */
static bool check_tcp(struct endpoint *endpoint, void *socket, bool keyed, struct error *error) {
    struct endpoint copy = *endpoint;
    const char *host = copy.text + strlen("tcp://");
    char *colon = strrchr(host, ':');
    if (!colon || !is_port(colon + 1)) return fail(error, "it needs a port up to 65535, as in tcp://127.0.0.1:5555");
    *colon = 0;
    if (!strcmp(host, "localhost")) host = "127.0.0.1";
    if (!strcmp(host, "*")) host = "0.0.0.0";
    struct in_addr address;
    int ipv6 = *host == '[';
    if (!ipv6 && inet_pton(AF_INET, host, &address) != 1)
        return fail(
            error,
            "write the address in digits, as in tcp://127.0.0.1:PORT, or * for all; beyond loopback it needs keys");
    if (!keyed && (ipv6 ? strcmp(host, "[::1]") != 0 : ntohl(address.s_addr) >> 24 != IN_LOOPBACKNET))
        return fail(error,
                    "beyond loopback, clients need keys; make them with \"kmoe keygen\" and give --secret-key and "
                    "--allowed-keys, or use tcp://127.0.0.1:PORT");
    zmq_setsockopt(socket, ZMQ_IPV6, &ipv6, sizeof ipv6);
    snprintf(endpoint->text, sizeof endpoint->text, "tcp://%s:%s", host, colon + 1);
    return true;
}

static bool bind_checked(struct listener *listener, void *socket, const struct access *access, struct error *error) {
    struct endpoint *endpoint = &listener->endpoint;
    const char *path = endpoint_path(endpoint->text);
    if (!path && strncmp(endpoint->text, "tcp://", strlen("tcp://")) != 0)
        return fail(error, "write ipc://PATH or tcp://127.0.0.1:PORT");
    if (path ? !claim_ipc(listener, path, error) : !check_tcp(endpoint, socket, access->secret_key, error))
        return false;

    mode_t mask = umask(access->for_group ? 0117 : 0177);
    int cause = zmq_bind(socket, endpoint->text) ? errno : 0;
    umask(mask);
    if (cause) return fail(error, "%s; choose another endpoint with --listen", zmq_strerror(cause));
    if (path) lstat(path, &listener->file);
    size_t size = sizeof endpoint->text;
    zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint->text, &size);
    return true;
}

bool listener_open(struct listener *listener, void *socket, const char *endpoint, const struct access *access,
                   struct error *error) {
    *listener = (struct listener){.lock = -1};
    if (endpoint)
        snprintf(listener->endpoint.text, sizeof listener->endpoint.text, "%s", endpoint);
    else if (!endpoint_make_default(&listener->endpoint, error))
        return false;
    if (bind_checked(listener, socket, access, error)) return true;
    error_prefix(error, "cannot listen on %s", listener->endpoint.text);
    listener_close(listener);
    return false;
}

void listener_close(struct listener *listener) {
    if (listener->lock < 0) return;
    const char *path = endpoint_path(listener->endpoint.text);
    struct stat now;
    if (lstat(path, &now) == 0 && now.st_dev == listener->file.st_dev && now.st_ino == listener->file.st_ino)
        unlink(path);
    close(listener->lock);
    listener->lock = -1;
}
