/* kmoe bench --agents: the figures of a whole job, in which contexts grow turn by turn. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "client/cli/bench/replay.h"
#include "client/lib/message_json.h"
#include "client/text/json/build.h"

struct job_figures {
    double seconds, first_token, slowest_first_token;
    double longest_pause; /* between two tokens of one reply */
    uint64_t prompt_tokens, computed_tokens, generated_tokens;
    uint32_t context; /* the longest prompt */
};

/* `waits` is scratch, with a value for each turn. */
static struct job_figures summarise(const struct bench_turn *turns, size_t count, int reply_tokens, double *waits) {
    struct job_figures job = {.generated_tokens = count * reply_tokens, .context = turns[count - 1].prompt_tokens};
    double start = INFINITY, end = 0;
    for (const struct bench_turn *turn = turns; turn < turns + count; turn++) {
        start = fmin(start, turn->sent);
        end = fmax(end, turn->times[reply_tokens - 1]);
        waits[turn - turns] = turn->times[0] - turn->sent;
        for (int i = 1; i < reply_tokens; i++)
            job.longest_pause = fmax(job.longest_pause, turn->times[i] - turn->times[i - 1]);
        job.prompt_tokens += turn->prompt_tokens;
        job.computed_tokens += turn->prompt_tokens - turn->cached_tokens;
    }
    job.seconds = end - start;
    job.first_token = bench_quantile(waits, count, 0.5);
    job.slowest_first_token = bench_quantile(waits, count, 1);
    return job;
}

static void print_json(const struct bench_script *script, const struct job_figures *job) {
    struct json_object *row =
        OBJECT("agents", WHOLE(script->clients), "turns", WHOLE(script->turns), "context", WHOLE(job->context),
               "total_seconds", real_json(job->seconds), "first_token_seconds", real_json(job->first_token),
               "slowest_first_token_seconds", real_json(job->slowest_first_token), "longest_pause_seconds",
               real_json(job->longest_pause), "prompt_tokens", WHOLE(job->prompt_tokens), "computed_tokens",
               WHOLE(job->computed_tokens), "generated_tokens", WHOLE(job->generated_tokens));
    puts(json_object_to_json_string_ext(row, JSON_STYLE));
    json_object_put(row);
}

static void print_text(const struct bench_script *script, const struct job_figures *job) {
    printf("agents         %d, with %d turns each and prompts of up to %u tokens\n", script->clients, script->turns,
           job->context);
    printf("total time     %.2f s\n", job->seconds);
    printf("first token    %.3f s in the median, and %.3f s at most\n", job->first_token, job->slowest_first_token);
    printf("longest pause  %.3f s\n", job->longest_pause);
    printf("computed       %" PRIu64 " of %" PRIu64 " prompt tokens, and %" PRIu64 " generated\n", job->computed_tokens,
           job->prompt_tokens, job->generated_tokens);
}

bool bench_agents(const struct invocation *call, const struct bench_script *script, bool json) {
    size_t count = (size_t)script->clients * script->turns;
    double *waits = calloc(count, sizeof *waits);
    if (!waits) return fail_memory(call->error);
    struct bench_turn *turns = bench_replay(call, script);
    bool ok = turns != NULL;
    if (ok) {
        struct job_figures job = summarise(turns, count, script->reply_tokens, waits);
        (json ? print_json : print_text)(script, &job);
    }
    free(turns);
    free(waits);
    return ok;
}
