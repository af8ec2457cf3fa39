/* Whether two groups are faster than one. They read the dense weights twice, and an expert twice if both choose it.
 *
 * How often that is depends on the text and on the expert cache. So every few passes the routing is noted, and that
 * pass's time is estimated both ways from the measured rates. No clock is read, so the same passes split alike. */
#include <string.h>

#include "daemon/model/batch_overlap.h"
#include "daemon/model/moe.h"
#include "daemon/placement/layer_costs.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/roles.h"

/* After the number of sequences has changed, the first passes are all estimated. */
enum { FIRST_SAMPLES = 3, SAMPLE_PERIOD = 4 };

#define SAMPLE_WEIGHT 0.3
/* The speedups from which passes begin to be split, and go on being. Each change needs other graphs. */
#define MIN_SPEEDUP_TO_BEGIN 1.04
#define MIN_SPEEDUP_TO_GO_ON 1.02
/* A layer's launches, without a graph. */
#define LAUNCH_SECONDS 100e-6

bool overlap_begin_estimate(struct batch_overlap *overlap) {
    int sequences = overlap->part[BOTH_GROUPS].sequences;
    if (sequences != overlap->sequences) overlap->sequences = sequences, overlap->passes = 0, overlap->pays = false;
    overlap->sampling = overlap->passes < FIRST_SAMPLES || overlap->passes % SAMPLE_PERIOD == 0;
    return overlap->pays;
}

/* A split pass is noted with its second group, while the host still has the first one's rows before that one's. */
void overlap_note_routing(const struct pass *pass, int layer) {
    struct batch_overlap *overlap = pass->model->overlap;
    if (!overlap || !overlap->sampling) return;
    const struct pass *whole = &pass->model->pass;
    if (pass->step->first_token + pass->rows < whole->step->tokens) return;
    int top_k = pass->d->routing.top_k, cut = overlap->part[SECOND_GROUP].first_token * top_k;
    struct layer_load *load = &overlap->loads[layer];
    load->seen = true;
    for (int pair = 0; pair < whole->step->tokens * top_k; pair++) {
        int expert = pair_expert(whole, pair), device = expert_lookup(pass->model->setup.experts, layer, expert)->gpu;
        const int parts[] = {pair < cut ? FIRST_GROUP : SECOND_GROUP, BOTH_GROUPS};
        for (const int *part = parts; part < parts + 2; part++) {
            load->of[*part][device].pairs++;
            if (!(overlap->chosen_by[expert] >> *part & 1)) load->of[*part][device].experts++;
            overlap->chosen_by[expert] |= 1U << *part;
        }
    }
    memset(overlap->chosen_by, 0, pass->d->routing.experts);
    for (int part = 0; pass->model->setup.experts->gpus_read_store && part < STEP_PARTS; part++) {
        struct pass own = {.model = pass->model, .rows = overlap->part[part].tokens};
        load->fetched[part] =
            (int16_t)miss_share_count(misses_share_of(&own, layer), load->of[part][DEVICE_HOST].experts);
    }
}

static struct layer_span span_of(const struct step *part) {
    struct layer_span span = {.tokens = part->tokens, .chunks = part->sequences};
    for (int first = 0; first < part->tokens; first += step_run(part, first, part->tokens))
        span.depth += (part->position[first] + 1.0) / part->sequences;
    return span;
}

/* Where the host has not seen the routing, it is taken to be even, with all experts on the layer's own device. */
static double experts_seconds(const struct model *model, int layer, int part, int device) {
    const struct description *d = model->d;
    const struct layer_load *load = &model->overlap->loads[layer];
    double experts = load->of[part][device].experts, pairs = load->of[part][device].pairs;
    if (!load->seen && layer_experts(d, layer) && device == model->plan->layer[layer].feed_forward) {
        int tokens = model->overlap->part[part].tokens;
        pairs = (double)tokens * d->routing.top_k;
        experts = d->routing.experts * (1 - pow(1 - (double)d->routing.top_k / d->routing.experts, tokens));
    }
    const struct rates *rates = &model->plan->rates;
    double rows = pairs / fmax(experts, 1), fetched = load->fetched[part];
    if (device == DEVICE_HOST)
        return experts ? CPU_LAYER_SECONDS + (experts - fetched) * rates_cpu_expert_seconds(rates, d, layer, rows) : 0;
    if (device != model->plan->layer[layer].feed_forward) fetched = 0;
    return fetched * (double)layout_part_bytes(d, layer, PART_EXPERTS) / rates->gpu[device].link +
           (experts + fetched) * rates_gpu_expert_seconds(&rates->gpu[device], d, layer, fmax(rows, 1));
}

static double message_seconds(const struct model *model, int from, int to, int tokens) {
    double bytes = 4.0 * tokens * (double)model->d->hidden;
    return from == to ? 0
                      : ROUND_TRIP_SECONDS / 2 + bytes / model->plan->rates.gpu[from == DEVICE_HOST ? to : from].link;
}

/* Takes a part, whose rows are ready at `time`, through a layer. Each device is busy until free_at[device]. */
static double schedule_layer(const struct model *model, int layer, int part, double time, double *free_at) {
    const struct plan *plan = model->plan;
    struct layer_span sequences = span_of(&model->overlap->part[part]), rows = {sequences.tokens, 1, sequences.depth};
    int attention = plan->layer[layer].attention, own = plan->layer[layer].feed_forward;
    double busy = layer_dense_seconds(plan, model->d, layer, PART_ATTENTION, rows) +
                  layer_mixing_seconds(plan, model->d, layer, sequences) +
                  (attention == DEVICE_HOST ? CPU_LAYER_SECONDS : GPU_LAYER_SECONDS);
    if (attention != DEVICE_HOST && !model->setup.graphs) busy = fmax(busy, LAUNCH_SECONDS);
    free_at[attention] = fmax(free_at[attention], time) + busy;
    double routed = fmax(free_at[own], free_at[attention] + message_seconds(model, attention, own, rows.tokens));
    time = free_at[own] = routed + layer_dense_seconds(plan, model->d, layer, PART_FEED_FORWARD, rows);
    for (int device = 0; device < plan->devices; device++) {
        if (!expert_layer_uses(model->setup.experts, layer, device)) continue;
        double message = message_seconds(model, own, device, rows.tokens);
        free_at[device] = fmax(free_at[device], routed + message) + experts_seconds(model, layer, part, device);
        time = fmax(time, free_at[device] + message);
    }
    return time;
}

/* Of the layers, with the parts from `first` to `last` taking turns. */
static double layers_seconds(const struct model *model, int first, int last) {
    double free_at[MAX_DEVICES] = {0}, ready[STEP_PARTS] = {0};
    for (int layer = 0; layer < model->d->layers; layer++)
        for (int part = first; part <= last; part++)
            ready[part] = schedule_layer(model, layer, part, ready[part], free_at);
    return ready[last];
}

void overlap_end_estimate(const struct model *model) {
    struct batch_overlap *overlap = model->overlap;
    double weight = fmax(1.0 / ++overlap->passes, SAMPLE_WEIGHT);
    if (!overlap->sampling) return;
    overlap->whole_seconds += weight * (layers_seconds(model, BOTH_GROUPS, BOTH_GROUPS) - overlap->whole_seconds);
    overlap->split_seconds += weight * (layers_seconds(model, FIRST_GROUP, SECOND_GROUP) - overlap->split_seconds);
    overlap->pays =
        overlap->whole_seconds > overlap->split_seconds * (overlap->pays ? MIN_SPEEDUP_TO_GO_ON : MIN_SPEEDUP_TO_BEGIN);
    overlap->sampling = false;
    memset(overlap->loads, 0, model->d->layers * sizeof *overlap->loads);
}
