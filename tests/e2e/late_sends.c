/* Preloaded into a client that will be refused, this holds its request until ZeroMQ has given the connection up, as a
 * busy machine may. */
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): ZeroMQ's end in underscores */
int zmq_connect(void *socket, const char *endpoint) {
    __typeof__(zmq_connect) *real;
    __typeof__(zmq_poll) *poll_sockets;
    *(void **)&real = dlsym(RTLD_NEXT, "zmq_connect");
    *(void **)&poll_sockets = dlsym(RTLD_NEXT, "zmq_poll");
    int result = real(socket, endpoint);
    zmq_pollitem_t room = {.socket = socket, .events = ZMQ_POLLOUT};
    while (!strncmp(endpoint, "tcp:", 4) && poll_sockets(&room, 1, 0) > 0) usleep(1000);
    return result;
}
