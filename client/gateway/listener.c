/* The socket on which the gateway listens. */
#include "client/gateway/listener.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Connections inherit TCP's keep-alive, which finds a client that vanished while it waited for a whole answer. */
enum { KEEP_ALIVE_SECONDS = 15 };

bool address_resolve(const char *host, int port, struct address *address, struct error *error) {
    char name[NI_MAXHOST], service[16];
    size_t length = strlen(host), brackets = length > 2 && host[0] == '[' && host[length - 1] == ']';
    snprintf(name, sizeof name, "%.*s", (int)(length - 2 * brackets), host + brackets);
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found;
    int result = getaddrinfo(name, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (result)
        return fail(error,
                    "--host: \"%s\" is no address (%s); give one such as 127.0.0.1 or ::, and the port in --port", host,
                    gai_strerror(result));
    /* Of a name's addresses, clients are likeliest to try IPv4's. */
    const struct addrinfo *chosen = found;
    while (chosen->ai_next && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
    if (chosen->ai_family != AF_INET) chosen = found;
    memcpy(&address->socket, chosen->ai_addr, chosen->ai_addrlen);
    address->size = chosen->ai_addrlen;
    freeaddrinfo(found);
    return true;
}

bool address_is_loopback(const struct address *address) {
    if (address->socket.ss_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)&address->socket)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)&address->socket)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

struct address_text address_url(const struct address *address) {
    char host[INET6_ADDRSTRLEN + 24] = "", port[8] = "";
    getnameinfo((const struct sockaddr *)&address->socket, address->size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    struct address_text url;
    snprintf(url.text, sizeof url.text, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
    return url;
}

static bool set_option(int listener, int level, int name, int value) {
    return !setsockopt(listener, level, name, &value, sizeof value);
}

int address_listen(struct address *address, struct error *error) {
    struct sockaddr *name = (struct sockaddr *)&address->socket;
    int listener = socket(name->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener >= 0 && set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1) &&
        set_option(listener, IPPROTO_TCP, TCP_NODELAY, 1) && set_option(listener, SOL_SOCKET, SO_KEEPALIVE, 1) &&
        set_option(listener, IPPROTO_TCP, TCP_KEEPIDLE, KEEP_ALIVE_SECONDS) &&
        set_option(listener, IPPROTO_TCP, TCP_KEEPINTVL, KEEP_ALIVE_SECONDS) &&
        (name->sa_family != AF_INET6 || set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0)) &&
        !bind(listener, name, address->size) && !listen(listener, SOMAXCONN) &&
        !getsockname(listener, name, &address->size))
        return listener;
    int cause = errno;
    if (listener >= 0) close(listener);
    error_set(error, "cannot listen on %s: %s; %s", address_url(address).text,
              cause == EADDRINUSE ? "the port is in use" : strerror(cause),
              cause == EADDRINUSE ? "stop the program that has it, or choose another with --port"
              : cause == EACCES   ? "choose a --port from 1024 up"
                                  : "give --host an address of this machine");
    return -1;
}
