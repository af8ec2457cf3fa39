/* The process behind a daemon's socket on this machine. */
#pragma once

#include <sys/types.h>

#include "client/lib/kmoe.h"
#include "proto/support/endpoint.h"

/* The endpoint that a request would go to now, and what is there. */
enum endpoint_state locate_daemon(const struct kmoe *client, struct endpoint *endpoint);

/* As the kernel knows it. It is 0 for a process outside this PID namespace, and -1, with errno, if none listens. */
pid_t listener_pid(const char *endpoint);

struct service {
    char unit[256]; /* "" if the process is not in one of kmoe's units */
    bool of_user;
};

/* `root` goes before /proc: "" but in tests. */
struct service service_of(const char *root, pid_t pid);

struct stop_command {
    char text[640];
};

/* The command that stops the daemon at this endpoint, in quotes, or a few words for a remote one. */
struct stop_command how_to_stop(const struct kmoe *client);
struct stop_command how_to_stop_service(const struct service *service);
