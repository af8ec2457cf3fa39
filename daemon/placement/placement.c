/* Turns the options and this machine into a problem for the planner, and its answer into workers or a report. */
#include "daemon/placement/placement.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/placement/gpus.h"
#include "daemon/placement/host_memory.h"
#include "daemon/placement/report.h"
#include "daemon/placement/rules/rules.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

/* A problem, and what it points to. */
struct planner_input {
    struct problem problem;
    struct topology topology;
    struct pins pins;
    int *shard_nodes;
};

static void survey_free(struct planner_input *survey) {
    topology_free(&survey->topology);
    pins_free(&survey->pins);
    free(survey->shard_nodes);
}

/* With no GPU at all the CPU runs the model, as it would without rules. */
static bool reconcile_rules(struct planner_input *survey, struct error *error) {
    const struct problem *problem = &survey->problem;
    struct pins *pins = &survey->pins;
    if (pins->gpus <= problem->gpus) return true;
    if (problem->gpus)
        return fail(error,
                    "--rules %s: line %d: cuda:%d needs %d GPUs, and this plan has %d; use rules for fewer GPUs, or "
                    "leave out --rules",
                    problem->options->rules, pins->gpus_line, pins->gpus - 1, pins->gpus, problem->gpus);
    log_warning("%s is set aside, as no GPU is in use", problem->options->rules);
    pins_clear(pins, problem->description);
    return true;
}

/* The caller calls survey_free either way. */
static bool survey_make(struct planner_input *survey, const struct placement_request *request, bool simulate,
                        struct error *error) {
    const struct placement_options *options = &request->options;
    *survey = (struct planner_input){0};
    if (!topology_discover(&survey->topology, error) || !pins_create(&survey->pins, request->description, error))
        return false;
    if (options->rules && !rules_pin(options->rules, request->description, &survey->pins, error)) return false;
    int shards = options->shards ? options->shards : topology_default_shards(&survey->topology);
    survey->shard_nodes = calloc(shards, sizeof *survey->shard_nodes);
    if (!survey->shard_nodes) return fail_memory(error);
    topology_place_shards(&survey->topology, shards, survey->shard_nodes);
    survey->topology.available /= 1 + request->neighbours;
    int64_t held = request->held_bytes + request->held_cache_bytes;
    survey->topology.available += held;
    survey->topology.cgroup.memory_available += min64(held, INT64_MAX - survey->topology.cgroup.memory_available);
    for (int s = 0; s < shards; s++) survey->topology.nodes[survey->shard_nodes[s]].available += held / shards;
    survey->problem = (struct problem){
        .description = request->description,
        .backends = request->backends,
        .options = options,
        .pins = &survey->pins,
        .expert_counts = request->expert_counts,
        .topology = &survey->topology,
        .simulated_host = simulate && options->ram,
        .threads = options->threads ? options->threads : topology_default_threads(&survey->topology),
        .shards = shards,
        .shard_nodes = survey->shard_nodes,
        .rates = request->rates,
        .held_bytes = request->held_bytes,
        .sizing_memory = request->sizing_memory,
        .followers = request->followers,
        .offers = request->offers,
    };
    return gpus_choose(request, simulate, &survey->problem, error) && reconcile_rules(survey, error);
}

/* Gives up the MTP layer before it takes to the disk: drafts would read more experts than they save. */
static bool solve(const struct placement_request *request, struct problem *problem, struct plan *plan,
                  struct error *error) {
    problem->may_drop_mtp = request->optional_mtp && description_draft_method(request->description);
    bool fits = planner_solve(problem, plan, error), drops = !fits && problem->may_drop_mtp;
    const char *dropped = request->description->drafter ? "drafter" : "MTP layer";
    problem->may_drop_mtp = false;
    if (drops) {
        plan_free(plan);
        description_drop_drafter(request->optional_mtp);
        fits = planner_solve(problem, plan, error);
    }
    if (!fits && request->options.offload_disk) {
        plan_free(plan);
        problem->offloading = true;
        fits = planner_solve(problem, plan, error);
    }
    if (fits) host_memory_finish(problem, plan);
    if (fits && drops) log_warning("the %s is left out, as memory is short", dropped);
    return fits;
}

static void warn_of_surprises(const struct problem *problem, const struct plan *plan) {
    const struct description *description = problem->description;
    if (plan->capacity.context > description->context)
        log_warning("--ctx %d is past the model's own context length of %" PRId64
                    " tokens; text beyond that may be poor, unless --rope-scaling extends it as the model card says",
                    plan->capacity.context, description->context);
    int usual = planner_base_context(description);
    if (!problem->options->context && !problem->options->cache_tokens && plan->capacity.context < usual)
        log_warning("memory is short, so the context length is %d tokens and not %d; --ctx sets it",
                    plan->capacity.context, usual);
    if (plan->cache_ram < problem->options->cache_ram)
        log_warning("--cache-ram is lowered from %s to the %s that are spare",
                    size_format(problem->options->cache_ram).text, size_format(plan->cache_ram).text);
    int64_t unpinned = plan->device[DEVICE_HOST].weights - plan->pinned;
    if (plan_streams(plan) && unpinned)
        log_warning(
            "memory is too short for the driver to pin the last %s of the weights, so long prompts may be slower",
            size_format(unpinned).text);
    for (int g = 0; g < problem->gpus; g++)
        if (!plan_uses(plan, 1 + g))
            log_warning("GPU %d stays idle: no part of the model goes into its %s", g,
                        size_format(problem->gpu[g].supply).text);
}

bool placement_decide(const struct placement_request *request, struct plan *plan, struct workers *workers,
                      struct error *error) {
    struct planner_input survey;
    struct problem *problem = &survey.problem;
    *plan = (struct plan){0};
    bool ok =
        survey_make(&survey, request, false, error) && solve(request, problem, plan, error) &&
        topology_place_workers(&survey.topology, problem->threads, problem->shards, survey.shard_nodes, workers, error);
    if (ok) {
        report_log(problem, plan);
        warn_of_surprises(problem, plan);
        if (workers->crowded)
            log_warning("--threads %d is more than affinity and the CPU quota allow; the default, %d, is faster",
                        workers->count, topology_default_threads(&survey.topology));
    } else {
        plan_free(plan);
    }
    survey_free(&survey);
    return ok;
}

bool placement_print(const struct placement_request *request, bool json, FILE *out, struct error *error) {
    struct planner_input survey;
    struct plan plan = {0};
    bool ok = survey_make(&survey, request, true, error) && solve(request, &survey.problem, &plan, error);
    if (ok) warn_of_surprises(&survey.problem, &plan);
    if (plan.placed && json) ok = report_json(&survey.problem, &plan, ok ? NULL : error->message, out, error) && ok;
    if (plan.placed && !json) report_table(&survey.problem, &plan, out);
    if (ok && !json) report_estimates(&survey.problem, &plan, out);
    plan_free(&plan);
    survey_free(&survey);
    return ok;
}

bool placement_offer(const struct placement_request *request, struct host_offer *offer, struct error *error) {
    struct planner_input survey;
    const struct problem *problem = &survey.problem;
    bool ok = survey_make(&survey, request, false, error);
    if (ok)
        *offer =
            (struct host_offer){planner_host_memory(problem), request->options.ram, problem->threads, problem->shards};
    survey_free(&survey);
    return ok;
}

bool placement_follow(const struct placement_request *request, const uint8_t *holders, int rank, int chunk,
                      struct plan *plan, struct workers *workers, struct error *error) {
    struct planner_input survey;
    const struct problem *problem = &survey.problem;
    *plan = (struct plan){0};
    bool ok =
        survey_make(&survey, request, false, error) && planner_follow(problem, holders, rank, chunk, plan, error) &&
        topology_place_workers(&survey.topology, problem->threads, problem->shards, survey.shard_nodes, workers, error);
    if (!ok) plan_free(plan);
    survey_free(&survey);
    return ok;
}

bool placement_threads(const struct placement_request *request, struct host_threads *host, struct error *error) {
    struct placement_request alone = {
        request->description, request->backends,
        .options = {.threads = request->options.threads, .shards = request->options.shards}};
    struct planner_input survey;
    const struct problem *problem = &survey.problem;
    bool ok = survey_make(&survey, &alone, false, error) &&
              topology_place_workers(&survey.topology, problem->threads, problem->shards, survey.shard_nodes,
                                     &host->workers, error);
    if (ok) {
        host->shards = problem->shards;
        host->memory = planner_host_memory(problem);
        snprintf(host->processor, sizeof host->processor, "%s", survey.topology.processor_name);
    }
    survey_free(&survey);
    return ok;
}

bool placement_need(const struct description *description, const struct backend_sizing *backends,
                    struct memory_need *need, struct error *error) {
    int context = planner_base_context(description);
    struct placement_request request = {
        description, backends,
        .options = {.context = context, .cache_tokens = context, .ram = INT64_MAX / 4, .ngram_table = NGRAM_DISK}};
    struct planner_input survey;
    struct plan plan = {0};
    bool ok = survey_make(&survey, &request, true, error) && planner_solve(&survey.problem, &plan, error);
    const struct device_plan *host = &plan.device[DEVICE_HOST];
    *need = (struct memory_need){context, host->weights, host->cache, device_total(host)};
    plan_free(&plan);
    survey_free(&survey);
    return ok;
}
