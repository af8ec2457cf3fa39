/* Both sides of an exchange. The rows stay FP32, as they do between a host and its GPUs. */
#include "daemon/cluster/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/backend/layer_operands.h"
#include "daemon/placement/roles.h"
#include "proto/support/clock.h"

struct expert_request {
    int32_t layer, tokens;
    float rows[]; /* [tokens][routed_stride] */
};

struct partner {
    struct expert_request *request;
    float *sums;     /* [tokens][hidden] */
    int32_t *tokens; /* each row's among the job's */
    _Atomic uint64_t exchanges, sent_bytes, received_bytes, wait_nanoseconds;
};

struct exchange {
    struct link *link;
    const struct description *d;
    const struct plan *plan;
    const struct expert_table *experts;
    int64_t stride;
    struct partner partners[MAX_HOSTS]; /* by rank */
};

static int64_t request_bytes(const struct exchange *x, int64_t tokens) {
    return (int64_t)sizeof(struct expert_request) + tokens * x->stride * (int64_t)sizeof(float);
}

static int64_t sum_bytes(const struct exchange *x, int64_t tokens) {
    return tokens * x->d->hidden * (int64_t)sizeof(float);
}

static bool take_buffers(struct exchange *x, struct error *error) {
    int64_t chunk = x->plan->capacity.chunk;
    if (request_bytes(x, chunk) > LINK_MAX_BYTES)
        return fail(error, "--chunk %lld makes messages of over 2 GiB between hosts; lower it", (long long)chunk);
    for (int rank = !x->plan->follows; rank <= x->plan->followers; rank++) {
        struct partner *p = &x->partners[rank];
        p->request = malloc(request_bytes(x, chunk));
        p->sums = malloc(sum_bytes(x, chunk));
        p->tokens = calloc(chunk, sizeof *p->tokens);
        if (!p->request || !p->sums || !p->tokens) return fail_memory(error);
    }
    return true;
}

struct exchange *exchange_create(struct link *link, const struct expert_table *experts, struct error *error) {
    struct exchange *x = calloc(1, sizeof *x);
    if (!x) return error_set(error, "out of memory"), NULL;
    x->link = link, x->experts = experts, x->d = experts->d, x->plan = experts->plan;
    x->stride = workspace_extents(x->d, &x->plan->capacity).routed_stride;
    if (take_buffers(x, error)) return x;
    exchange_destroy(x);
    return NULL;
}

void exchange_destroy(struct exchange *x) {
    for (int rank = 0; x && rank < MAX_HOSTS; rank++) {
        free(x->partners[rank].request);
        free(x->partners[rank].sums);
        free(x->partners[rank].tokens);
    }
    free(x);
}

static void choose_tokens(struct exchange *x, const struct feed_forward *job) {
    for (int rank = 1; rank <= x->plan->followers; rank++)
        *x->partners[rank].request = (struct expert_request){job->layer, 0};
    for (int t = 0; t < job->tokens && layer_experts(x->d, job->layer); t++) {
        const int32_t *choices = routed_choices(&job->routed, t);
        for (int i = 0; i < x->d->routing.top_k; i++) {
            int rank = expert_lookup(x->experts, job->layer, choices[i])->rank;
            if (!rank) continue;
            struct partner *p = &x->partners[rank];
            if (!p->request->tokens || p->tokens[p->request->tokens - 1] != t) p->tokens[p->request->tokens++] = t;
        }
    }
}

void exchange_begin(struct exchange *x, struct backend *host, const struct feed_forward *job) {
    choose_tokens(x, job);
    for (int rank = 1; rank <= x->plan->followers; rank++) {
        struct partner *p = &x->partners[rank];
        int tokens = p->request->tokens;
        if (!tokens) continue;
        cpu_gather(host, job->routed.values, p->tokens, tokens, x->stride, p->request->rows);
        link_receive(x->link, rank, p->sums, sum_bytes(x, tokens));
        link_send(x->link, rank, p->request, request_bytes(x, tokens));
        p->exchanges++;
        p->sent_bytes += request_bytes(x, tokens);
    }
}

bool exchange_end(struct exchange *x, struct backend *host, const struct feed_forward *job, const atomic_bool *abandon,
                  struct error *error) {
    for (int rank = 1; rank <= x->plan->followers; rank++) {
        struct partner *p = &x->partners[rank];
        int tokens = p->request->tokens;
        if (!tokens) continue;
        double began = clock_seconds();
        if (link_wait(x->link, rank, abandon, INFINITY) != sum_bytes(x, tokens))
            return link_check(x->link, error) &&
                   fail(error, "%s has not answered in full", link_title(x->link, rank).text);
        p->wait_nanoseconds += (uint64_t)((clock_seconds() - began) * 1e9);
        p->received_bytes += sum_bytes(x, tokens);
        cpu_scatter_add(host, p->sums, p->tokens, tokens, x->d->hidden, job->out);
    }
    return true;
}

/* The CPU backend uses the layer and the choices as indices, so they must be in range. */
static bool is_sound(const struct exchange *x, struct expert_request *request, int64_t size) {
    const struct description *d = x->d;
    if (size < request_bytes(x, 1) || size != request_bytes(x, request->tokens) || request->layer < 0 ||
        request->layer >= description_all_layers(d) || !layer_experts(d, request->layer))
        return false;
    struct routed_rows rows = {request->rows, x->stride, d->hidden, &d->routing};
    for (int64_t t = 0; t < request->tokens; t++)
        for (int i = 0; i < d->routing.top_k; i++)
            if ((uint32_t)routed_choices(&rows, t)[i] >= (uint32_t)d->routing.experts) return false;
    return true;
}

bool exchange_serve(struct exchange *x, struct backend *host, const atomic_bool *abandon, struct error *error) {
    struct partner *p = &x->partners[0];
    for (;;) {
        link_receive(x->link, 0, p->request, request_bytes(x, x->plan->capacity.chunk));
        int64_t size = link_wait(x->link, 0, abandon, INFINITY);
        if (size < 0) return true;
        if (!is_sound(x, p->request, size)) return fail(error, "rank 0 has sent a request that makes no sense");
        struct routed_rows routed = {host->activations.moe.routed, x->stride, x->d->hidden, &x->d->routing};
        struct feed_forward job = layer_routed_experts(x->d, p->request->layer, routed, p->request->tokens);
        job.out = p->sums;
        cpu_copy(host, p->request->rows, routed.values, job.tokens * x->stride, false);
        host->operations->feed_forward(host, &job);
        if (atomic_load(abandon)) return true; /* the sums are not whole */
        link_send(x->link, 0, p->sums, sum_bytes(x, job.tokens));
    }
}

struct exchange_statistics exchange_statistics(const struct exchange *x, int rank) {
    const struct partner *p = &x->partners[rank];
    return (struct exchange_statistics){p->exchanges, p->sent_bytes, p->received_bytes,
                                        (double)p->wait_nanoseconds / 1e9};
}
