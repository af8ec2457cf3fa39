/* What the gateway counts, in Prometheus' text format. */
#include "client/gateway/counters.h"

#include "client/gateway/acceptor.h"

void counters_add(struct counters *counters, const struct daemon_exchange *exchange, int status, double start) {
    counters->answers[exchange->admission.route - routes][status - MIN_STATUS]++;
    counters->prompt_tokens += exchange->tally.prompt_tokens;
    counters->cached_tokens += exchange->tally.cached_tokens;
    counters->completion_tokens += exchange->tally.completion_tokens;
    if (!exchange->first_token) return;
    counters->first_tokens++;
    counters->first_token_microseconds += (uint64_t)((exchange->first_token - start) * 1e6);
}

static void declare(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP kmoe_gateway_%s %s\n# TYPE kmoe_gateway_%s %s\n", name, help, name, type);
}

static void print_one(FILE *out, const char *name, const char *help, unsigned long long value) {
    declare(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
    fprintf(out, "kmoe_gateway_%s %llu\n", name, value);
}

void counters_print(const struct counters *counters, bool daemon_up, FILE *out) {
    print_one(out, "daemon_up", "1 if the daemon answered for these metrics.", daemon_up);
    print_one(out, "connections", "Open HTTP connections.", (unsigned)acceptor_connections(counters->acceptor));
    print_one(out, "requests_in_flight", "Requests that are being read or answered, this one too.",
              counters->in_flight);
    declare(out, "requests_total", "counter", "Requests that have ended. With status 499, the client left.");
    for (int route = 0; route < ROUTE_COUNT; route++)
        for (int status = MIN_STATUS; status <= MAX_STATUS; status++) {
            unsigned long long count = counters->answers[route][status - MIN_STATUS];
            if (count)
                fprintf(out, "kmoe_gateway_requests_total{route=\"%s\",status=\"%d\"} %llu\n", routes[route].path,
                        status, count);
        }
    print_one(out, "prompt_tokens_total", "Tokens in prompts.", counters->prompt_tokens);
    print_one(out, "cached_tokens_total", "Those that were found in the prefix cache.", counters->cached_tokens);
    print_one(out, "completion_tokens_total", "Tokens in replies.", counters->completion_tokens);
    declare(out, "first_token_seconds", "summary", "Time from a request's headers to its reply's first text.");
    fprintf(out, "kmoe_gateway_first_token_seconds_sum %.6f\nkmoe_gateway_first_token_seconds_count %llu\n",
            (double)counters->first_token_microseconds * 1e-6, (unsigned long long)counters->first_tokens);
}
