/* Preloaded into a client that will be refused, this holds its request until the refusal has come and the connection is
 * given up, as a busy machine may. */
#include <dlfcn.h>
#include <string.h>
#include <zmq.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): ZeroMQ's end in underscores */
int zmq_connect(void *socket, const char *endpoint) {
    static void *monitor;
    __typeof__(zmq_connect) *real, *disconnect;
    __typeof__(zmq_poll) *poll_sockets;
    *(void **)&real = dlsym(RTLD_NEXT, "zmq_connect");
    *(void **)&disconnect = dlsym(RTLD_NEXT, "zmq_disconnect");
    *(void **)&poll_sockets = dlsym(RTLD_NEXT, "zmq_poll");
    if (real(socket, endpoint)) return -1;
    if (!strncmp(endpoint, "inproc:", 7)) {
        monitor = socket;
        return 0;
    }
    poll_sockets(&(zmq_pollitem_t){.socket = monitor, .events = ZMQ_POLLIN}, 1, -1);
    /* ZeroMQ does this itself, except when the refusal came before its zmq_connect had returned. */
    return disconnect(socket, endpoint);
}
