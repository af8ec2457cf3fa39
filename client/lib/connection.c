/* The DEALER socket: connecting, waiting for replies, and noticing a daemon that is absent or gone. */
#include "client/lib/connection.h"

#include <errno.h>
#include <json.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "proto/support/clock.h"
#include "proto/support/size.h"

#define REQUEST_LIMIT (16 * MIB)
#define CANCEL_SECONDS 1.0
#define MIN_TIMEOUT_SECONDS 1e-3 /* the protocol takes 0 for no limit */
/* Replies may be a MiB each: a slow caller pauses the daemon before they fill memory. */
enum { QUEUED_REPLIES = 32 };

/* With `zmq`, the client borrows that context. */
static struct kmoe *open_client(const char *endpoint, void *zmq) {
    struct kmoe *client = calloc(1, sizeof *client);
    if (!client) return NULL;
    client->find_endpoint = !endpoint;
    if (endpoint) snprintf(client->endpoint.text, sizeof client->endpoint.text, "%s", endpoint);
    client->silence_limit = 60;
    client->restart.presence = &client->restart.own;
    pthread_mutex_init(&client->restart.own.lock, NULL);
    client->interrupts = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    client->borrows_zmq = zmq != NULL;
    client->zmq = client->interrupts < 0 ? NULL : zmq ? zmq : zmq_ctx_new();
    if (client->zmq) return client;
    int cause = errno;
    kmoe_close(client);
    errno = cause;
    return NULL;
}

struct kmoe *kmoe_open(const char *endpoint) {
    return open_client(endpoint, NULL);
}

static void disconnect(struct kmoe *client) {
    if (client->socket) {
        /* Otherwise ZeroMQ's thread could block on telling a closed monitor of an event. */
        zmq_socket_monitor(client->socket, NULL, 0);
        zmq_close(client->socket);
    }
    if (client->monitor) zmq_close(client->monitor);
    client->socket = client->monitor = NULL;
    client->answered = client->turned_away = false;
    client->unconfirmed_id = 0;
}

void kmoe_close(struct kmoe *client) {
    if (!client) return;
    disconnect(client);
    while (client->zmq && !client->borrows_zmq && zmq_ctx_term(client->zmq) && errno == EINTR) continue;
    if (client->interrupts >= 0) close(client->interrupts);
    kmoe__reply__free_unpacked(client->status_reply, NULL);
    json_object_put(client->status_json);
    pthread_mutex_destroy(&client->restart.own.lock);
    free(client);
}

const char *kmoe_message(const struct kmoe *client) {
    return client->error.message;
}

void kmoe_set_silence_limit(struct kmoe *client, double seconds) {
    client->silence_limit = seconds;
}

enum kmoe_result kmoe_set_keys(struct kmoe *client, const char *secret_key_file, const char *daemon_key_file) {
    struct request_settings keyed = client->settings;
    if (!key_read_secret(secret_key_file, &keyed.secret_key, &client->error) ||
        !key_read_public(daemon_key_file, &keyed.daemon_key, &client->error))
        return KMOE_INVALID_ARGUMENT;
    if (zmq_curve_public(keyed.public_key.text, keyed.secret_key.text))
        return connection_fail(client, KMOE_FAILED, "cannot use the key in %s: %s", secret_key_file,
                               zmq_strerror(errno));
    client->settings = keyed;
    disconnect(client);
    return KMOE_OK;
}

void kmoe_set_timeout(struct kmoe *client, double seconds) {
    client->settings.timeout = seconds;
}

enum kmoe_result kmoe_set_salt(struct kmoe *client, const void *salt, size_t size) {
    if (size > sizeof client->settings.salt)
        return connection_fail(client, KMOE_INVALID_ARGUMENT, "the salt has %zu bytes, and the most is %zu", size,
                               sizeof client->settings.salt);
    if (size) memcpy(client->settings.salt, salt, size);
    client->settings.salt_size = size;
    return KMOE_OK;
}

struct kmoe *connection_clone(const struct kmoe *client) {
    struct kmoe *clone =
        open_client(client->find_endpoint ? NULL : client->endpoint.text, client->lends_zmq ? client->zmq : NULL);
    if (!clone) return NULL;
    clone->settings = client->settings;
    clone->silence_limit = client->silence_limit;
    clone->restart.wait = client->restart.wait;
    clone->restart.on_outage = client->restart.on_outage;
    clone->restart.presence = client->restart.presence;
    return clone;
}

bool connection_share(struct kmoe *client, int clones) {
    /* A clone has three sockets, and ZeroMQ frees those that were closed a little later. */
    zmq_ctx_set(client->zmq, ZMQ_MAX_SOCKETS, ZMQ_MAX_SOCKETS_DFLT + 6 * clones);
    void *first = zmq_socket(client->zmq, ZMQ_PAIR);
    client->lends_zmq = first && !zmq_close(first);
    return client->lends_zmq || fail(&client->error, "cannot start ZeroMQ: %s", zmq_strerror(errno));
}

void kmoe_interrupt(struct kmoe *client) {
    int saved = errno;
    eventfd_write(client->interrupts, 1);
    errno = saved;
}

static enum kmoe_result take_interrupt(struct kmoe *client) {
    eventfd_t count;
    if (eventfd_read(client->interrupts, &count)) return KMOE_OK;
    return connection_fail(client, KMOE_CANCELLED, "interrupted");
}

enum kmoe_result connection_pause(struct kmoe *client, int milliseconds) {
    zmq_poll(&(zmq_pollitem_t){.fd = client->interrupts, .events = ZMQ_POLLIN}, 1, milliseconds);
    return take_interrupt(client);
}

static enum kmoe_result explain_absence(struct kmoe *client) {
    const char *endpoint = client->endpoint.text;
    if (endpoint_probe(endpoint) == ENDPOINT_DENIED)
        return connection_fail(client, KMOE_FAILED,
                               "you may not use the daemon's socket, %s; run as its owner, or join its group",
                               endpoint_path(endpoint));
    if (client->find_endpoint)
        return connection_fail(
            client, KMOE_NO_DAEMON,
            "no daemon is running (looked at %s and %s); start one with \"kmoed --model PATH\" or \"kmoe run MODEL\", "
            "or with \"systemctl start kmoed\" if the service is installed",
            endpoint, SYSTEM_ENDPOINT);
    return connection_fail(client, KMOE_NO_DAEMON,
                           "no daemon is listening at %s; start one with \"kmoed --model PATH --listen %s\"", endpoint,
                           endpoint);
}

static bool uses_keys(const struct kmoe *client) {
    return *client->settings.secret_key.text && !endpoint_path(client->endpoint.text);
}

static bool set_keys(const struct kmoe *client) {
    const struct request_settings *s = &client->settings;
    return !zmq_setsockopt(client->socket, ZMQ_CURVE_SERVERKEY, s->daemon_key.text, sizeof s->daemon_key) &&
           !zmq_setsockopt(client->socket, ZMQ_CURVE_PUBLICKEY, s->public_key.text, sizeof s->public_key) &&
           !zmq_setsockopt(client->socket, ZMQ_CURVE_SECRETKEY, s->secret_key.text, sizeof s->secret_key);
}

/* ZeroMQ hides refused and broken connections from the socket's user, so a monitor watches for them. Its queue has no
 * limit, since a full one would block the thread that serves every socket of the context. */
static bool open_sockets(struct kmoe *client) {
    static atomic_ullong monitors;
    char address[48];
    snprintf(address, sizeof address, "inproc://monitor-%llu", monitors++);
    int linger = 0, unlimited = 0, queued = QUEUED_REPLIES, ipv6 = strchr(client->endpoint.text, '[') != NULL;
    client->socket = zmq_socket(client->zmq, ZMQ_DEALER);
    client->monitor = zmq_socket(client->zmq, ZMQ_PAIR);
    return client->socket && client->monitor && !zmq_setsockopt(client->socket, ZMQ_LINGER, &linger, sizeof linger) &&
           !zmq_setsockopt(client->socket, ZMQ_RCVHWM, &queued, sizeof queued) &&
           !zmq_setsockopt(client->socket, ZMQ_IPV6, &ipv6, sizeof ipv6) && (!uses_keys(client) || set_keys(client)) &&
           !zmq_setsockopt(client->monitor, ZMQ_RCVHWM, &unlimited, sizeof unlimited) &&
           !zmq_socket_monitor(client->socket, address,
                               ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH) &&
           !zmq_connect(client->monitor, address) && !zmq_connect(client->socket, client->endpoint.text);
}

static bool has_event(const struct kmoe *client) {
    return zmq_poll(&(zmq_pollitem_t){.socket = client->monitor, .events = ZMQ_POLLIN}, 1, 0) != 0;
}

bool connection_is_intact(const struct kmoe *client) {
    return client->socket && !has_event(client);
}

enum kmoe_result connection_ensure(struct kmoe *client) {
    /* An event between requests means that the daemon went away; another may be there by now. */
    if (connection_is_intact(client)) return KMOE_OK;
    disconnect(client);
    if (client->find_endpoint && endpoint_find(&client->endpoint) != ENDPOINT_LIVE) return explain_absence(client);
    if (open_sockets(client)) return KMOE_OK;
    int cause = errno;
    disconnect(client);
    if (cause == EINVAL || cause == EPROTONOSUPPORT)
        return connection_fail(client, KMOE_INVALID_ARGUMENT,
                               "\"%s\" is not an endpoint; write ipc:///PATH or tcp://127.0.0.1:PORT",
                               client->endpoint.text);
    return connection_fail(client, cause == EMFILE && client->borrows_zmq ? KMOE_BUSY : KMOE_FAILED,
                           "cannot connect to %s: %s", client->endpoint.text, zmq_strerror(cause));
}

/* Takes the monitor's next event. KMOE_OK means that the daemon is there, and that ZeroMQ will try again. */
static enum kmoe_result explain_event(struct kmoe *client) {
    uint16_t event = 0;
    zmq_recv(client->monitor, &event, sizeof event, ZMQ_DONTWAIT);
    zmq_recv(client->monitor, &(char){0}, 1, ZMQ_DONTWAIT); /* the address */
    if (event == ZMQ_EVENT_CONNECT_RETRIED) {
        client->turned_away = endpoint_probe(client->endpoint.text) == ENDPOINT_LIVE;
        return client->turned_away ? KMOE_OK : explain_absence(client);
    }
    if (event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH)
        return connection_fail(
            client, KMOE_FAILED,
            "the daemon at %s does not allow this key; add the line \"public %s\" to its --allowed-keys",
            client->endpoint.text, client->settings.public_key.text);
    restart_note_loss(client, LOSS_CRASH);
    if (!client->answered && !endpoint_path(client->endpoint.text))
        return connection_fail(client, KMOE_LOST,
                               "%s closed the connection without a reply: %s, kmoed has stopped or has too many "
                               "connections, or that is another "
                               "program; see the daemon's log",
                               client->endpoint.text,
                               uses_keys(client) ? "the daemon's key is another or it uses none"
                                                 : "it needs --key and --daemon-key");
    if (!client->answered)
        return connection_fail(client, KMOE_LOST,
                               "%s closed the connection without a reply: kmoed has stopped or has too many "
                               "connections, or that is another "
                               "program; see the daemon's log",
                               client->endpoint.text);
    return connection_fail(client, KMOE_LOST, "the daemon at %s went away before it finished the reply; see its log",
                           client->endpoint.text);
}

enum kmoe_result connection_send(struct kmoe *client, Kmoe__Request *request) {
    if (!client->socket) return connection_fail(client, KMOE_LOST, "the connection to the daemon was lost");
    request->version = KMOE__VERSION__VERSION_CURRENT;
    request->id = ++client->last_id;
    request->timeout_seconds = client->settings.timeout;
    if (client->restart.waited && isfinite(client->restart.deadline))
        request->timeout_seconds = fmax(client->restart.deadline - clock_seconds(), MIN_TIMEOUT_SECONDS);
    request->cache_salt = (ProtobufCBinaryData){client->settings.salt_size, client->settings.salt};
    request->tenant = (ProtobufCBinaryData){client->settings.tenant_size, client->settings.tenant};
    size_t size = kmoe__request__get_packed_size(request);
    if (size > REQUEST_LIMIT)
        return connection_fail(client, KMOE_INVALID_ARGUMENT,
                               "the request is %s, and the most is %s; send fewer tokens",
                               size_format((int64_t)size).text, size_format(REQUEST_LIMIT).text);
    zmq_msg_t frame;
    if (zmq_msg_init_size(&frame, size)) return connection_fail(client, KMOE_FAILED, "out of memory");
    kmoe__request__pack(request, zmq_msg_data(&frame));
    int sent;
    while ((sent = zmq_msg_send(&frame, client->socket, ZMQ_DONTWAIT)) < 0 && errno == EINTR) continue;
    if (sent >= 0) return KMOE_OK;
    enum kmoe_result result =
        connection_fail(client, KMOE_FAILED, "cannot send to %s: %s", client->endpoint.text, zmq_strerror(errno));
    /* A socket whose handshake has already been refused takes no message. */
    enum kmoe_result refusal = has_event(client) ? explain_event(client) : KMOE_OK;
    zmq_msg_close(&frame);
    disconnect(client);
    return refusal ? refusal : result;
}

/* What the daemon sent before it went is delivered first. */
static enum kmoe_result receive_frame(struct kmoe *client, double seconds, zmq_msg_t *frame) {
    double deadline = clock_seconds() + seconds;
    zmq_pollitem_t items[] = {{.socket = client->monitor, .events = ZMQ_POLLIN},
                              {.socket = client->socket, .events = ZMQ_POLLIN},
                              {.fd = client->interrupts, .events = ZMQ_POLLIN}};
    for (;;) {
        double left = fmax(0, deadline - clock_seconds());
        int ready = zmq_poll(items, 3, (long)ceil(fmin(left, 3600) * 1e3));
        if (ready < 0 && errno == EINTR) continue;
        if (ready < 0) return connection_fail(client, KMOE_FAILED, "cannot wait for a reply: %s", zmq_strerror(errno));
        if (items[2].revents && take_interrupt(client)) return KMOE_CANCELLED;
        if (zmq_msg_recv(frame, client->socket, ZMQ_DONTWAIT) >= 0) return KMOE_OK;
        enum kmoe_result result = items[0].revents ? explain_event(client) : KMOE_OK;
        if (result) return result;
        if (left == 0 && client->turned_away && !client->answered)
            return connection_fail(
                client, KMOE_LOST,
                "the daemon at %s has taken no new connection for %.3g s; try again later, or see its log",
                client->endpoint.text, seconds);
        if (left == 0)
            return connection_fail(client, KMOE_LOST, "the daemon at %s has been silent for %.3g s; see its log",
                                   client->endpoint.text, seconds);
    }
}

/* The next reply to request `id`, or to any if that is 0. Any failure but an interrupt ends the connection. */
static enum kmoe_result receive_reply(struct kmoe *client, uint64_t id, double seconds, Kmoe__Reply **reply) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    enum kmoe_result result;
    while (!(result = receive_frame(client, seconds, &frame))) {
        *reply = kmoe__reply__unpack(NULL, zmq_msg_size(&frame), zmq_msg_data(&frame));
        if (!*reply || !(*reply)->version)
            result = connection_fail(client, KMOE_FAILED, "the program at %s does not speak kmoe's protocol",
                                     client->endpoint.text);
        else if ((*reply)->version != KMOE__VERSION__VERSION_CURRENT)
            result = connection_fail(client, KMOE_UNSUPPORTED,
                                     "the daemon speaks version %u of the protocol, and this client version %d; "
                                     "install both from one release, and restart the daemon",
                                     (*reply)->version, KMOE__VERSION__VERSION_CURRENT);
        else if (!id || (*reply)->id == id || (*reply)->id == 0)
            break;
        kmoe__reply__free_unpacked(*reply, NULL);
        if (result) break;
    }
    zmq_msg_close(&frame);
    if (result) *reply = NULL;
    if (result && result != KMOE_CANCELLED) disconnect(client);
    client->answered = client->answered || !result;
    if (!result && (*reply)->id == client->unconfirmed_id) client->unconfirmed_id = 0;
    return result;
}

enum kmoe_result connection_receive(struct kmoe *client, Kmoe__Reply **reply) {
    *reply = NULL;
    return client->socket ? receive_reply(client, 0, client->silence_limit, reply) : KMOE_LOST;
}

void connection_cancel(struct kmoe *client, uint64_t id) {
    if (!client->socket) return;
    struct error reason = client->error;
    Kmoe__CancelRequest body = KMOE__CANCEL_REQUEST__INIT;
    body.id = id;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_CANCEL;
    request.cancel = &body;
    if (connection_send(client, &request))
        disconnect(client);
    else
        client->unconfirmed_id = request.id;
    client->error = reason;
}

/* If the daemon does not confirm soon, closing the socket cancels too. */
void connection_flush(struct kmoe *client) {
    struct error reason = client->error;
    Kmoe__Reply *reply = NULL;
    if (client->unconfirmed_id && receive_reply(client, client->unconfirmed_id, CANCEL_SECONDS, &reply))
        disconnect(client);
    kmoe__reply__free_unpacked(reply, NULL);
    client->error = reason;
}

enum kmoe_result connection_error(struct kmoe *client, const Kmoe__Error *error) {
    error_set(&client->error, "%s", error->message);
    /* ZeroMQ connects again by itself, so a request can reach the next daemon before the first one's loss is read. */
    bool replaced = error->code == KMOE__ERROR__CODE__NOT_READY && !connection_is_intact(client);
    if ((error->fatal || replaced) && client->restart.wait > 0) return restart_note_loss(client, LOSS_CRASH), KMOE_LOST;
    switch (error->code) {
    case KMOE__ERROR__CODE__WRONG_VERSION:
    case KMOE__ERROR__CODE__UNSUPPORTED:
        return KMOE_UNSUPPORTED;
    case KMOE__ERROR__CODE__INVALID_ARGUMENT:
        return KMOE_INVALID_ARGUMENT;
    case KMOE__ERROR__CODE__CONTEXT_EXCEEDED:
        return KMOE_CONTEXT_EXCEEDED;
    case KMOE__ERROR__CODE__NOT_READY:
        return KMOE_NOT_READY;
    case KMOE__ERROR__CODE__BUSY:
        return KMOE_BUSY;
    case KMOE__ERROR__CODE__CANCELLED:
        return KMOE_CANCELLED;
    case KMOE__ERROR__CODE__DEADLINE_EXCEEDED:
        return KMOE_DEADLINE_EXCEEDED;
    case KMOE__ERROR__CODE__STOPPING:
        restart_note_loss(client, error->stays_down ? LOSS_STAYS_DOWN : LOSS_SHUTDOWN);
        return KMOE_LOST;
    default:
        return KMOE_FAILED;
    }
}

/* With `kept`, the last reply that has the wanted body goes to the caller, even on failure. */
static enum kmoe_result converse(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                 reply_handler *handle, void *context, Kmoe__Reply **kept) {
    enum kmoe_result result = connection_ensure(client);
    if (!result) result = connection_send(client, request);
    if (result) return result;
    bool last = false;
    while (!result && !last) {
        Kmoe__Reply *reply;
        result = receive_reply(client, request->id, client->silence_limit, &reply);
        if (result) break;
        last = reply->last;
        if (reply->body_case == KMOE__REPLY__BODY_ERROR) {
            result = connection_error(client, reply->error);
        } else if (reply->body_case == body && kept) {
            kmoe__reply__free_unpacked(*kept, NULL);
            *kept = reply;
            continue;
        } else if (handle && reply->body_case == body) {
            result = handle(client, reply, context);
        }
        kmoe__reply__free_unpacked(reply, NULL);
    }
    if (!last) connection_cancel(client, request->id);
    connection_flush(client);
    return result;
}

enum kmoe_result connection_stream(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                   reply_handler *handle, void *context) {
    return converse(client, request, body, handle, context, NULL);
}

enum kmoe_result connection_ask(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                Kmoe__Reply **reply) {
    *reply = NULL;
    enum kmoe_result result = converse(client, request, body, NULL, NULL, reply);
    if (!result && !*reply) return connection_fail(client, KMOE_FAILED, "the daemon's reply is of the wrong kind");
    if (!result && body == KMOE__REPLY__BODY_STATUS) restart_note_status(client, (*reply)->status);
    if (result) {
        kmoe__reply__free_unpacked(*reply, NULL);
        *reply = NULL;
    }
    return result;
}
