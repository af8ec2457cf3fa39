/* The process behind a daemon's socket on this machine. */
#include "client/cli/local/process.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/cli/places.h"
#include "client/lib/connection.h"

enum endpoint_state locate_daemon(const struct kmoe *client, struct endpoint *endpoint) {
    *endpoint = client->endpoint;
    return client->find_endpoint ? endpoint_find(endpoint) : endpoint_probe(endpoint->text);
}

pid_t listener_pid(const char *endpoint) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", endpoint_path(endpoint) ? endpoint_path(endpoint) : "");
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    struct ucred peer = {.pid = -1};
    socklen_t size = sizeof peer;
    if (!connect(fd, (struct sockaddr *)&address, sizeof address))
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    int cause = errno;
    close(fd);
    errno = cause;
    return peer.pid;
}

/* A daemon that was started from cron or a terminal is in some service too, so only kmoe's own count. */
struct service service_of(const char *root, pid_t pid) {
    struct service service = {"", false};
    FILE *groups = fopen(path_of("%s/proc/%d/cgroup", root, pid).text, "re");
    for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        if (fnmatch("kmoed*.service", basename(line), 0)) continue;
        snprintf(service.unit, sizeof service.unit, "%s", basename(line));
        service.of_user = strstr(line, "/user@") != NULL;
    }
    if (groups) fclose(groups);
    return service;
}

struct stop_command how_to_stop_service(const struct service *service) {
    struct stop_command advice;
    snprintf(advice.text, sizeof advice.text, "\"%s stop %s\"",
             service->of_user ? "systemctl --user" : "sudo systemctl", service->unit);
    return advice;
}

struct stop_command how_to_stop(const struct kmoe *client) {
    struct endpoint endpoint;
    if (locate_daemon(client, &endpoint) == ENDPOINT_UNKNOWN)
        return (struct stop_command){"SIGTERM on its own machine"};
    struct service service = service_of("", listener_pid(endpoint.text));
    if (*service.unit) return how_to_stop_service(&service);
    struct stop_command advice = {"\"kmoe stop\""};
    if (!client->find_endpoint) snprintf(advice.text, sizeof advice.text, "\"kmoe --connect %s stop\"", endpoint.text);
    return advice;
}
