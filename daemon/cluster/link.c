/* MPI has no timeouts, tells nobody of a dead peer, and moves bytes only while it is being called. So each side sends
 * heartbeats, and a thread keeps calling while the workers compute. */
#include "daemon/cluster/link.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "daemon/backend/module.h"
#include "daemon/cluster/transport.h"
#include "daemon/interfaces.h"
#include "daemon/placement/plan.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

#define NOTE_SECONDS 0.2
#define IDLE_TENDING_SECONDS 0.1
#define BUSY_TENDING_SECONDS 0.0001
#define CLOSING_SECONDS 3.0
/* These are within the second that mpirun leaves between SIGTERM and SIGKILL. */
#define FAILED_CLOSING_SECONDS 0.6
#define SUSPECT_SECONDS 0.7
#define STUCK_SECONDS 0.3
#define GONE "is gone: it has died, or its host or the network is down"
/* A wait spins through the gaps of a decode step. After that, each sleep is a small fraction of the time waited so far.
 */
#define SPIN_SECONDS 0.01
#define NAP_PART (1.0 / 32)
#define MAX_NAP_SECONDS 0.02

/* A smaller message goes into the socket at once, and needs no polling. */
enum { LARGE_BYTES = 32 << 10 };

enum channel { DATA_OUT, DATA_IN, NOTE_OUT, NOTE_IN, CHANNELS };
enum note_kind { NOTE_ALIVE, NOTE_STOPPED, NOTE_FAILED };

/* All versions share this form, so that one can tell another why it leaves. Only a failure has its text sent. */
struct note {
    int32_t kind;
    char host[LINK_NAME_BYTES];
    char text[2048];
};

struct rank_peer {
    bool pending[CHANNELS];
    int received;
    bool large; /* one of the data transfers */
    struct note in, out;
    char host[LINK_NAME_BYTES];
    double heard, noted, posted;
    bool gone;
};

struct link {
    const struct mpi_module *mpi;
    int rank, first_peer, end_peer;
    double timeout;
    pthread_t thread;

    pthread_mutex_t lock; /* for MPI, and all below */
    pthread_cond_t wake;
    bool closing;
    struct note own; /* of a kind other than NOTE_ALIVE once the link has ended */
    bool failed;
    struct error failure;
    void (*on_end)(void *context, const char *failure);
    void *context;
    struct rank_peer peers[MAX_HOSTS];
};

static struct peer_name title_of(const struct link *link, int rank) {
    struct peer_name name;
    const char *host = link->peers[rank].host;
    snprintf(name.text, sizeof name.text, *host ? "rank %d (%s)" : "rank %d%s", rank, host);
    return name;
}

static bool has_ended(const struct link *link) {
    return link->own.kind != NOTE_ALIVE;
}

static void tell_end(struct link *link) {
    if (link->on_end) link->on_end(link->context, link->failed ? link->failure.message : NULL);
    link->on_end = NULL;
}

/* The first failure is the one that counts. `how` is NULL for none. */
static void lose(struct link *link, int rank, const char *how, const char *cause) {
    link->peers[rank].gone = true;
    if (how && !link->failed) error_set(&link->failure, "%s %s%s", title_of(link, rank).text, how, cause);
    link->failed |= how != NULL;
    if (has_ended(link)) return;
    link->own.kind = how ? NOTE_FAILED : NOTE_STOPPED;
    snprintf(link->own.text, sizeof link->own.text, "%s", link->failure.message);
    tell_end(link);
}

/* Whether the transfer has just ended well. */
static bool move_on(struct link *link, int rank, enum channel channel) {
    struct rank_peer *peer = &link->peers[rank];
    struct error error;
    int size = 0;
    if (!peer->pending[channel]) return false;
    enum transfer_state state = link->mpi->test(rank * CHANNELS + (int)channel, &size, &error);
    peer->pending[channel] = state == TRANSFER_PENDING;
    if (state == TRANSFER_FAILED) lose(link, rank, "cannot be reached: ", error.message);
    if (state != TRANSFER_DONE) return false;
    if (channel == DATA_IN) peer->received = size;
    if (channel == DATA_IN || channel == NOTE_IN) peer->heard = clock_seconds();
    return true;
}

static void post(struct link *link, int rank, enum channel channel, void *bytes, int64_t size) {
    bool out = channel == DATA_OUT || channel == NOTE_OUT;
    int transfer = rank * CHANNELS + (int)channel, tag = channel >= NOTE_OUT;
    link->peers[rank].pending[channel] = true;
    if (out)
        link->mpi->send(transfer, rank, tag, bytes, (int)size);
    else
        link->mpi->receive(transfer, rank, tag, bytes, (int)size);
}

static void take_note(struct link *link, int rank) {
    struct rank_peer *peer = &link->peers[rank];
    memcpy(peer->host, peer->in.host, LINK_NAME_BYTES - 1);
    peer->in.text[sizeof peer->in.text - 1] = '\0';
    if (peer->in.kind == NOTE_ALIVE)
        post(link, rank, NOTE_IN, &peer->in, sizeof peer->in);
    else if (peer->in.kind != NOTE_STOPPED)
        lose(link, rank, "has failed: ", peer->in.text);
    else
        lose(link, rank, rank == 0 || has_ended(link) ? NULL : "was told to stop", "");
}

/* Returns whether a large transfer is under way. */
static bool tend(struct link *link, int rank) {
    struct rank_peer *peer = &link->peers[rank];
    for (enum channel channel = DATA_OUT; channel < NOTE_IN; channel++) move_on(link, rank, channel);
    while (move_on(link, rank, NOTE_IN)) take_note(link, rank);
    double now = clock_seconds();
    if (!peer->gone && now - peer->heard > link->timeout) {
        char cause[128];
        snprintf(cause, sizeof cause, "%g s; its host or the network is down, or --link-timeout is too short",
                 link->timeout);
        lose(link, rank, "has not been heard from for ", cause);
    }
    if (!peer->pending[NOTE_OUT] && peer->out.kind == NOTE_ALIVE &&
        (has_ended(link) || now - peer->noted >= NOTE_SECONDS)) {
        peer->out = link->own;
        peer->noted = now;
        post(link, rank, NOTE_OUT, &peer->out,
             peer->out.kind == NOTE_FAILED ? sizeof peer->out : offsetof(struct note, text));
    }
    return peer->large && !peer->gone && (peer->pending[DATA_OUT] || peer->pending[DATA_IN]);
}

static struct timespec as_timespec(double seconds) {
    return (struct timespec){(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
}

static void *keep(void *argument) {
    struct link *link = argument;
    pthread_mutex_lock(&link->lock);
    while (!link->closing) {
        bool busy = false;
        for (int rank = link->first_peer; rank < link->end_peer; rank++) busy |= tend(link, rank);
        struct timespec until = as_timespec(clock_seconds() + (busy ? BUSY_TENDING_SECONDS : IDLE_TENDING_SECONDS));
        pthread_cond_clockwait(&link->wake, &link->lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&link->lock);
    return NULL;
}

static bool start(struct link *link, int ranks, struct error *error) {
    static const struct module mpi = {
        "MPI",         "kmoe-mpi.so", "kmoe_mpi_module",
        MPI_INTERFACE, true,          "install the package kmoe-mpi, or libopenmpi-dev and run make again"};
    if (ranks > MAX_HOSTS)
        return fail(error, "mpirun has started %d ranks, and kmoe uses at most %d; give it one for each host", ranks,
                    MAX_HOSTS);
    if (!(link->mpi = module_load(&mpi, error)) || !link->mpi->start(ranks * CHANNELS, error)) return false;
    gethostname(link->own.host, LINK_NAME_BYTES - 1);
    for (int rank = link->first_peer; rank < link->end_peer; rank++) {
        link->peers[rank].heard = clock_seconds();
        post(link, rank, NOTE_IN, &link->peers[rank].in, sizeof(struct note));
        tend(link, rank);
    }
    int cause = pthread_create(&link->thread, NULL, keep, link);
    if (!cause) pthread_setname_np(link->thread, "kmoe-link");
    return !cause || fail(error, "cannot start a thread: %s", strerror(cause));
}

struct link *link_open(struct launch launch, double timeout, struct error *error) {
    struct link *link = calloc(1, sizeof *link);
    if (!link) return error_set(error, "out of memory"), NULL;
    link->rank = launch.rank;
    link->first_peer = launch.rank ? 0 : 1;
    link->end_peer = launch.rank ? 1 : launch.ranks;
    link->timeout = timeout;
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->wake, NULL);
    if (start(link, launch.ranks, error)) return link;
    free(link);
    return NULL;
}

void link_watch(struct link *link, void (*on_end)(void *context, const char *failure), void *context) {
    pthread_mutex_lock(&link->lock);
    link->on_end = on_end;
    link->context = context;
    if (has_ended(link)) tell_end(link);
    pthread_mutex_unlock(&link->lock);
}

/* Where Open MPI itself finds a peer gone, its call never returns, and this process is soon killed. */
void link_suspect(struct link *link) {
    struct timespec until = as_timespec(clock_seconds() + STUCK_SECONDS);
    if (pthread_mutex_clocklock(&link->lock, CLOCK_MONOTONIC, &until) != 0) {
        const char *cause = "another rank is gone, and Open MPI is ending the job; mpirun's messages name the rank";
        log_error("%s", cause);
        if (link->on_end) link->on_end(link->context, cause);
        return;
    }
    for (int rank = link->first_peer; rank < link->end_peer; rank++) {
        tend(link, rank);
        if (!link->peers[rank].gone && clock_seconds() - link->peers[rank].heard > SUSPECT_SECONDS)
            lose(link, rank, GONE, "");
    }
    pthread_mutex_unlock(&link->lock);
}

bool link_check(struct link *link, struct error *error) {
    pthread_mutex_lock(&link->lock);
    bool failed = link->failed;
    if (failed) *error = link->failure;
    pthread_mutex_unlock(&link->lock);
    return !failed;
}

static void nap(double seconds) {
    struct timespec time = as_timespec(seconds);
    nanosleep(&time, NULL);
}

/* Whether every peer has been told, and has answered. */
static bool part(struct link *link) {
    bool over = true;
    for (int rank = link->first_peer; rank < link->end_peer; rank++) {
        const struct rank_peer *peer = &link->peers[rank];
        tend(link, rank);
        over &= peer->gone && peer->out.kind != NOTE_ALIVE && !peer->pending[NOTE_OUT];
    }
    return over;
}

bool link_close(struct link *link, const char *failure, struct error *error) {
    pthread_mutex_lock(&link->lock);
    link->closing = true;
    pthread_cond_signal(&link->wake);
    pthread_mutex_unlock(&link->lock);
    pthread_join(link->thread, NULL);

    bool first = !has_ended(link);
    if (first) link->own.kind = failure ? NOTE_FAILED : NOTE_STOPPED;
    if (first && failure) snprintf(link->own.text, sizeof link->own.text, "%s", failure);
    double patience = failure || link->failed ? FAILED_CLOSING_SECONDS : CLOSING_SECONDS;
    for (double until = clock_seconds() + patience; !part(link) && clock_seconds() < until;) nap(0.001);
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        if (!link->peers[rank].gone) lose(link, rank, GONE, "");
    bool ok = failure || !link->failed;
    if (!ok) *error = link->failure;
    /* Otherwise some rank would not join in, and it would never return. */
    if (!failure && !link->failed) link->mpi->finish();
    pthread_cond_destroy(&link->wake);
    pthread_mutex_destroy(&link->lock);
    free(link);
    return ok;
}

static void post_data(struct link *link, int rank, enum channel channel, void *bytes, int64_t size) {
    struct rank_peer *peer = &link->peers[rank];
    pthread_mutex_lock(&link->lock);
    if (!has_ended(link)) post(link, rank, channel, bytes, size);
    peer->posted = clock_seconds();
    /* A follower's receive has the largest possible size, and the follower polls it itself. */
    if (link->rank == 0 && size > LARGE_BYTES) {
        peer->large = true;
        pthread_cond_signal(&link->wake);
    }
    pthread_mutex_unlock(&link->lock);
}

void link_send(struct link *link, int rank, const void *bytes, int64_t size) {
    post_data(link, rank, DATA_OUT, (void *)bytes, size);
}

void link_receive(struct link *link, int rank, void *bytes, int64_t max) {
    post_data(link, rank, DATA_IN, bytes, max);
}

int64_t link_wait(struct link *link, int rank, const atomic_bool *abandon, double seconds) {
    struct rank_peer *peer = &link->peers[rank];
    for (double began = clock_seconds();;) {
        pthread_mutex_lock(&link->lock);
        move_on(link, rank, DATA_OUT);
        move_on(link, rank, DATA_IN);
        bool ended = has_ended(link), done = !peer->pending[DATA_OUT] && !peer->pending[DATA_IN];
        if (done) peer->large = false;
        int received = peer->received;
        pthread_mutex_unlock(&link->lock);
        double now = clock_seconds(), waited = now - peer->posted;
        if (done && !ended) return received;
        if (ended || atomic_load(abandon) || now - began >= seconds) return -1;
        if (waited < SPIN_SECONDS)
            sched_yield();
        else
            nap(fmin(waited * NAP_PART, MAX_NAP_SECONDS));
    }
}

struct peer_name link_host(struct link *link, int rank) {
    struct peer_name name;
    pthread_mutex_lock(&link->lock);
    tend(link, rank);
    snprintf(name.text, sizeof name.text, "%s", link->peers[rank].host);
    pthread_mutex_unlock(&link->lock);
    return name;
}

struct peer_name link_title(struct link *link, int rank) {
    pthread_mutex_lock(&link->lock);
    tend(link, rank); /* its first note may be waiting */
    struct peer_name name = title_of(link, rank);
    pthread_mutex_unlock(&link->lock);
    return name;
}
