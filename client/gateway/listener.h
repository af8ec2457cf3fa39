/* The socket on which the gateway listens. */
#pragma once

#include <netdb.h>

#include "proto/support/error.h"

struct address {
    struct sockaddr_storage socket;
    socklen_t size;
};

struct address_text {
    char text[INET6_ADDRSTRLEN + 48];
};

/* `host` is a name or an address, with or without IPv6's brackets. */
bool address_resolve(const char *host, int port, struct address *address, struct error *error);
bool address_is_loopback(const struct address *address);
/* As in "http://[::1]:8080". */
struct address_text address_url(const struct address *address);

/* A listening socket, or -1. With port 0, `address` gets the port that was chosen. */
int address_listen(struct address *address, struct error *error);
