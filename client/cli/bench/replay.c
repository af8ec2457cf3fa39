/* kmoe bench's clients, which run side by side and note when each token comes. */
#include "client/cli/bench/replay.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/connection.h"
#include "proto/support/clock.h"

struct runner {
    const struct bench_script *script;
    struct kmoe *client;
    pthread_t thread;
    enum kmoe_result result;
    struct bench_turn *turns, *turn;
    int32_t *context; /* with room for every turn */
    size_t count;     /* of those, so far */
};

/* An excerpt that reaches the text's end goes on at its start. */
static void draw_tokens(const struct bench_script *script, int32_t *tokens, int count) {
    const struct id_list *text = &script->text;
    size_t start = arc4random_uniform((uint32_t)text->count);
    for (int i = 0; i < count; i++)
        tokens[i] =
            text->count ? text->ids[(start + i) % text->count] : (int32_t)arc4random_uniform(script->vocabulary);
}

static int reply_length(const struct runner *runner) {
    return (int)(runner->count - runner->turn->prompt_tokens);
}

static bool note_token(void *context, const struct kmoe_token *token) {
    struct runner *runner = context;
    if (reply_length(runner) == runner->script->reply_tokens) return false;
    runner->turn->times[reply_length(runner)] = clock_seconds();
    runner->context[runner->count++] = token->id;
    return true;
}

/* A reply at temperature 1 seldom repeats itself, so n-gram drafts do not flatter the rate. */
static enum kmoe_result take_turn(struct runner *runner) {
    const struct bench_script *script = runner->script;
    struct kmoe_generate_options options = {sizeof options, (uint32_t)script->reply_tokens, .temperature = 1,
                                            .ignore_eos = true};
    draw_tokens(script, runner->context + runner->count, script->turn_tokens);
    runner->count += script->turn_tokens;
    runner->turn->prompt_tokens = (uint32_t)runner->count;
    runner->turn->sent = clock_seconds();
    const struct kmoe_outcome *outcome;
    enum kmoe_result result =
        kmoe_generate(runner->client, runner->context, runner->count, &options, note_token, runner, &outcome);
    if (result) return result;
    runner->turn->cached_tokens = outcome->cached_tokens;
    if (reply_length(runner) == script->reply_tokens) return KMOE_OK;
    return connection_fail(runner->client, KMOE_FAILED, "a reply had %d tokens, where %d were asked for",
                           reply_length(runner), script->reply_tokens);
}

static void *run_client(void *argument) {
    struct runner *runner = argument;
    for (int i = 0; !runner->result && i < runner->script->turns; i++) {
        runner->turn = &runner->turns[i];
        runner->result = take_turn(runner);
    }
    return NULL;
}

static bool run_clients(const struct invocation *call, struct runner *runners, int count) {
    int started = 0;
    bool ok = true;
    for (; ok && started < count; started += ok) {
        struct runner *runner = &runners[started];
        ok = (runner->client = connection_clone(call->client)) &&
             pthread_create(&runner->thread, NULL, run_client, runner) == 0;
        if (ok) continue;
        kmoe_close(runner->client);
        error_set(call->error, "cannot start client %d; raise \"ulimit -n\"", started + 1);
    }
    for (int i = 0; i < started; i++) {
        pthread_join(runners[i].thread, NULL);
        if (ok && runners[i].result) ok = fail(call->error, "%s", kmoe_message(runners[i].client));
        kmoe_close(runners[i].client);
    }
    return ok;
}

static struct bench_turn *allocate_turns(const struct bench_script *script) {
    size_t count = (size_t)script->clients * script->turns;
    struct bench_turn *turns = calloc(count, sizeof *turns + script->reply_tokens * sizeof *turns->times);
    for (size_t i = 0; turns && i < count; i++) turns[i].times = (double *)(turns + count) + i * script->reply_tokens;
    return turns;
}

struct bench_turn *bench_replay(const struct invocation *call, const struct bench_script *script) {
    size_t length = script->shared_tokens + (size_t)script->turns * (script->turn_tokens + script->reply_tokens);
    int32_t *contexts = calloc(script->clients, length * sizeof *contexts);
    struct bench_turn *turns = allocate_turns(script);
    struct runner runners[MAX_CLIENTS];
    bool ok = (contexts && turns) || fail_memory(call->error);
    if (ok) draw_tokens(script, contexts, script->shared_tokens);
    for (int i = 0; ok && i < script->clients; i++) {
        runners[i] = (struct runner){script, .turns = turns + (size_t)i * script->turns,
                                     .context = contexts + i * length, .count = (size_t)script->shared_tokens};
        if (i) memcpy(runners[i].context, contexts, script->shared_tokens * sizeof *contexts);
    }
    ok = ok && run_clients(call, runners, script->clients);
    free(contexts);
    if (!ok) free(turns);
    return ok ? turns : NULL;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double bench_quantile(double *values, size_t count, double share) {
    qsort(values, count, sizeof *values, compare_times);
    return values[(size_t)(share * (double)(count - 1) + 0.5)];
}
