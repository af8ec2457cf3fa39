/* ZeroMQ's authentication protocol (RFC 27). Without a handler, CURVE would admit any key. */
#include "daemon/server/authentication.h"

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "proto/support/clock.h"
#include "proto/support/keys.h"
#include "proto/support/log.h"

#define WARNING_SECONDS 10.0

enum { FRAME_VERSION, FRAME_ID, FRAME_DOMAIN, FRAME_ADDRESS, FRAME_IDENTITY, FRAME_MECHANISM, FRAME_KEY, FRAME_COUNT };
enum { FRAME_BYTES = 256, KEY_BYTES = 32 };

struct zap_frame {
    int size;
    char bytes[FRAME_BYTES + 1];
};

/* The file is read for each handshake, so a change holds at once. One that cannot be read admits nobody. */
static bool is_listed(const struct authentication *authentication, const struct zap_frame *frames,
                      struct error *reason) {
    struct key key;
    if (strcmp(frames[FRAME_MECHANISM].bytes, "CURVE") != 0 || frames[FRAME_KEY].size != KEY_BYTES)
        return fail(reason, "it has no key");
    zmq_z85_encode(key.text, (const uint8_t *)frames[FRAME_KEY].bytes, KEY_BYTES);
    struct key_list list;
    bool read = keys_read_public(authentication->allowed_keys, &list, reason), found = false;
    for (int i = 0; read && i < list.count; i++) found |= strcmp(list.keys[i].text, key.text) == 0;
    free(list.keys);
    return found || (read && fail(reason, "%s has no line \"public %s\"", authentication->allowed_keys, key.text));
}

static bool receive(void *socket, struct zap_frame *frames) {
    memset(frames, 0, (FRAME_COUNT + 1) * sizeof *frames);
    for (int more = 1, count = 0; more;) {
        struct zap_frame *frame = &frames[count];
        frame->size = zmq_recv(socket, frame->bytes, FRAME_BYTES, 0);
        if (frame->size < 0 && errno == EINTR) continue;
        if (frame->size < 0 || zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more})) return false;
        count += count < FRAME_COUNT;
    }
    return true;
}

static void *answer(void *argument) {
    struct authentication *authentication = argument;
    struct zap_frame frames[FRAME_COUNT + 1];
    while (receive(authentication->socket, frames)) {
        struct error reason;
        bool admitted = is_listed(authentication, frames, &reason),
             warns = clock_seconds() >= authentication->last_warning + WARNING_SECONDS;
        if (!admitted)
            log_write(warns ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG, "refused a client at %s: %s",
                      frames[FRAME_ADDRESS].bytes, reason.message);
        if (!admitted && warns) authentication->last_warning = clock_seconds();
        const char *const reply[] = {"1.0", frames[FRAME_ID].bytes, admitted ? "200" : "400", "", "", ""};
        for (int i = 0; i < 6; i++)
            zmq_send(authentication->socket, reply[i], strlen(reply[i]), i < 5 ? ZMQ_SNDMORE : 0);
    }
    zmq_close(authentication->socket);
    return NULL;
}

static bool use_curve(void *router, const struct key *secret) {
    int on = 1;
    return !zmq_setsockopt(router, ZMQ_CURVE_SERVER, &on, sizeof on) &&
           !zmq_setsockopt(router, ZMQ_CURVE_SECRETKEY, secret->text, sizeof secret->text) &&
           !zmq_setsockopt(router, ZMQ_ZAP_DOMAIN, "kmoe", 4);
}

bool authentication_open(struct authentication *authentication, void *context, void *router, const char *secret_key,
                         const char *allowed_keys, struct error *error) {
    struct key secret;
    struct key_list list = {0};
    bool ok = key_read_secret(secret_key, &secret, error) && keys_read_public(allowed_keys, &list, error);
    free(list.keys);
    if (!ok) return false;
    if (!list.count) log_warning("%s lists no key yet, so no client is admitted over TCP", allowed_keys);
    *authentication =
        (struct authentication){allowed_keys, zmq_socket(context, ZMQ_REP), .last_warning = -WARNING_SECONDS};
    int cause = authentication->socket && use_curve(router, &secret) &&
                        !zmq_bind(authentication->socket, "inproc://zeromq.zap.01")
                    ? pthread_create(&authentication->thread, NULL, answer, authentication)
                    : errno;
    if (!cause) return true;
    if (authentication->socket) zmq_close(authentication->socket);
    authentication->socket = NULL;
    return fail(error, "cannot use the key in %s: %s; libzmq must be built with CURVE", secret_key,
                zmq_strerror(cause));
}

void authentication_close(struct authentication *authentication) {
    if (authentication->socket) pthread_join(authentication->thread, NULL);
    authentication->socket = NULL;
}
