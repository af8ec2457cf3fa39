/* Says why a model does not fit: the need, the supply, and what would fit. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

#include "daemon/placement/candidate.h"
#include "proto/support/size.h"

void candidate_state_shortfall(const struct candidate *candidate, struct error *out) {
    struct shortfall lack = candidate_shortfall(candidate);
    struct size_text need = size_format(lack.need), supply = size_format(lack.supply);
    const struct device_plan *device =
        &candidate->plan.device[lack.kind == SHORT_OF_VRAM ? 1 + lack.where : DEVICE_HOST];
    struct error parts;
    error_set(&parts, "%s of weights, %s of KV cache for %" PRId64 " tokens, %s of workspace",
              size_format(device->weights).text, size_format(device->cache).text,
              (int64_t)candidate->plan.capacity.pages * PAGE_TOKENS,
              size_format(device_total(device) - device->weights - device->cache).text);
    switch (lack.kind) {
    case SHORT_OF_VRAM:
        error_set(out, "GPU %d needs %s for what the rules put there (%s), and has %s", lack.where, need.text,
                  parts.message, supply.text);
        break;
    case SHORT_OF_RAM_OPTION:
        error_set(out, "the host needs %s for weights, and --ram allows %s", need.text, supply.text);
        break;
    case SHORT_OF_CGROUP:
        error_set(out, "the host needs %s (%s), and the control group's memory limit of %s leaves %s", need.text,
                  parts.message, size_format(candidate->problem->topology->cgroup.memory_limit).text, supply.text);
        break;
    case SHORT_OF_NODE:
        error_set(out, "the NUMA nodes with shards need %s for the weights, and have %s available", need.text,
                  supply.text);
        break;
    default:
        error_set(out, "the host needs %s (%s), and has %s available", need.text, parts.message, supply.text);
    }
}

/* A size as an option takes it, rounded up. */
static struct size_text option_size(int64_t bytes) {
    struct size_text out;
    int64_t unit = bytes > 8 * GIB ? GIB : MIB;
    snprintf(out.text, sizeof out.text, "%" PRId64 "%c", howmany(bytes, unit), unit == GIB ? 'G' : 'M');
    return out;
}

static void state_remedy(struct shortfall lack, struct error *out) {
    struct size_text more = size_format(lack.need - lack.supply);
    switch (lack.kind) {
    case SHORT_OF_VRAM:
        error_set(out, "rules that put %s less on that GPU, or no --rules", more.text);
        break;
    case SHORT_OF_RAM_OPTION:
        error_set(out, "--ram %s, a quantisation that is %s smaller, or that much more on GPUs",
                  option_size(lack.need).text, more.text);
        break;
    case SHORT_OF_CGROUP:
        error_set(out, "a limit that is %s higher (MemoryMax=, docker --memory), or a quantisation that much smaller",
                  more.text);
        break;
    case SHORT_OF_NODE:
        error_set(out, "%s more on those nodes, or more --shards if other nodes have cores", more.text);
        break;
    default:
        error_set(out, "%s more memory, on the host or on GPUs, or a quantisation that much smaller", more.text);
    }
}

/* The most pages with which the model fits; 0 if it fits with none. */
static int max_pages(struct candidate *candidate, struct capacity capacity) {
    int low = 0, high = capacity.pages - 1, context = capacity.context;
    while (low < high) {
        capacity.pages = (low + high + 1) / 2;
        capacity.context = MIN(context, capacity.pages * PAGE_TOKENS);
        if (candidate_fit(candidate, capacity))
            low = capacity.pages;
        else
            high = capacity.pages - 1;
    }
    return low;
}

/* The options, followed by ", or ", under which the model fits as the machine is. */
static void state_smaller_capacity(struct candidate *candidate, struct capacity capacity, struct error *out) {
    int tokens = max_pages(candidate, capacity) * PAGE_TOKENS;
    out->message[0] = '\0';
    if (tokens >= capacity.context) {
        error_set(out, "--cache-tokens %d, or ", tokens);
    } else if (tokens) {
        error_set(out,
                  candidate->problem->options->cache_tokens ? "--ctx %1$d --cache-tokens %1$d, or " : "--ctx %1$d, or ",
                  tokens);
    } else {
        while ((capacity.chunk /= 2)) {
            capacity.sequences = MIN(capacity.sequences, capacity.chunk);
            if (!candidate_fit(candidate, capacity)) continue;
            error_set(out, "--chunk %d, or ", capacity.chunk);
            return;
        }
    }
}

void candidate_explain(struct candidate *candidate, struct error *error) {
    struct capacity capacity = candidate->plan.capacity;
    struct shortfall lack = candidate_shortfall(candidate);
    struct error shortfall, smaller, remedy;
    candidate_state_shortfall(candidate, &shortfall);
    state_remedy(lack, &remedy);
    state_smaller_capacity(candidate, capacity, &smaller);
    struct capacity bytes = capacity;
    bytes.cache_type = CACHE_Q8;
    bool halved = capacity.cache_type != CACHE_Q8 && candidate_fit(candidate, bytes);
    struct capacity alone = capacity;
    alone.states = 2, alone.sequences = 1;
    bool single = capacity.states > alone.states && candidate_fit(candidate, alone);
    candidate->offloading = true;
    bool spilt = !candidate->problem->offloading && candidate_fit(candidate, capacity) &&
                 candidate->plan.holder[HOLDER_DISK].experts;
    candidate->offloading = candidate->problem->offloading;
    candidate_fit(candidate, capacity);
    const char *despite = candidate->offloading && candidate->plan.holder[HOLDER_DISK].experts
                              ? ", even with its experts on disk"
                          : candidate->plan.followers ? ", with the other hosts full"
                                                      : "";
    error_set(error, "the model does not fit%s: %s. It would fit with %s%s%s%s%s", despite, shortfall.message,
              smaller.message, halved ? "--cache-type q8_0, or " : "", single ? "--states 2, or " : "", remedy.message,
              spilt ? ". With --offload-disk it runs as it is, more slowly, reading some experts from their files"
                    : "");
}
