/* Finds the host's rates for a plan: in their file, or by measuring them once. */
#include <math.h>
#include <stdlib.h>

#include "daemon/backend/cpu/measure.h"
#include "daemon/instance.h"
#include "daemon/interfaces.h"
#include "daemon/placement/piece_size.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/rates_file.h"
#include "daemon/placement/report.h"
#include "proto/support/kernel_files.h"
#include "proto/support/log.h"

/* A smaller model runs from the CPU's caches, and its passes are shorter than a measurement. */
enum { MIN_MEASURED_BYTES = 256 << 20 };

struct calibration {
    struct instance *instance;
    struct rates_file file;
    struct rates *rates;
    bool types[TYPE_ID_LIMIT];
    struct host_threads host;
    bool may_measure, changed;
};

struct record_key {
    char text[320];
};

static int64_t model_bytes(const struct description *d) {
    int64_t bytes = 0;
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++)
        bytes += w->count * piece_size(w, w->rows, w->cols);
    return bytes;
}

static struct record_key key_of(const struct calibration *c, int device) {
    struct record_key key;
    if (device == DEVICE_HOST) {
        snprintf(key.text, sizeof key.text, "%s; threads %d; shards %d; kernels %s %s", c->host.processor,
                 c->host.workers.count, c->host.shards, c->instance->kernels->name, CPU_KERNELS_DIGEST);
        return key;
    }
    const struct gpu_info *gpu = &c->instance->gpus[device - 1];
    char folder[64];
    snprintf(folder, sizeof folder, "/sys/bus/pci/devices/%s", gpu->slot);
    snprintf(key.text, sizeof key.text, "%s; slot %s x%d; beside %s; kernels %s", gpu->name, gpu->slot,
             (int)kernel_file_number(folder, "current_link_width", NULL, 0), c->host.processor, CUDA_KERNELS_DIGEST);
    return key;
}

/* With frozen counts, any record that there is stays, so that each start splits the work alike. */
static bool should_measure(const struct calibration *c, enum record_state state) {
    const struct daemon_options *options = c->instance->options;
    if (options->measure) return true;
    return c->may_measure &&
           (state == RECORD_ABSENT || (state != RECORD_SOUND && options->hot_experts == HOT_EXPERTS_LEARN));
}

/* Returns whether the device's rates are now other than assumed. One that is `present` is in this machine. */
static bool calibrate(struct calibration *c, int device, bool present) {
    struct rate_list list;
    rate_list_make(&list, c->rates, &c->instance->description, device);
    /* A record under the device's own name was written by hand, and holds for any hardware. */
    if (rates_file_get(&c->file, report_device_name(device), &list) != RECORD_ABSENT) return true;
    if (!present) return false;
    struct record_key key = key_of(c, device);
    enum record_state state = rates_file_get(&c->file, key.text, &list);
    if (!should_measure(c, state)) return state != RECORD_ABSENT;

    double before[sizeof list.rate / sizeof *list.rate];
    for (int i = 0; i < list.count; i++) before[i] = *list.rate[i].value;
    struct error error;
    bool disturbed = device != DEVICE_HOST && c->instance->gpus[device - 1].shared;
    if (!(device == DEVICE_HOST
              ? cpu_measure_rates(&c->host, c->instance->kernels, c->types, c->rates, &disturbed, &error)
              : gpu_module()->measure(device, &c->rates->gpu[device], &error))) {
        log_warning("cannot measure the rates of %s: %s", report_device_name(device), error.message);
        return state != RECORD_ABSENT;
    }
    if (c->instance->options->hot_experts == HOT_EXPERTS_FROZEN && !c->instance->options->measure)
        rates_file_get(&c->file, key.text, &list); /* another quantisation of the model may rely on those */
    /* Other programs only ever slow a measurement. A GPU with a display always has some, so two of its
     * measurements that agree are taken as sound. */
    bool agrees = state >= RECORD_DISTURBED;
    for (int i = 0; disturbed && state >= RECORD_DISTURBED && i < list.count; i++) {
        agrees = agrees && device != DEVICE_HOST && fabs(*list.rate[i].value / before[i] - 1) < 0.1;
        *list.rate[i].value = fmax(*list.rate[i].value, before[i]);
    }
    rates_file_put(&c->file, key.text, &list, disturbed && !agrees);
    log_info("measured the rates of %s%s", report_device_name(device),
             disturbed ? ", which other programs were using" : "");
    return c->changed = true;
}

static bool calibrate_all(struct calibration *c, const struct placement_request *request, struct error *error) {
    struct instance *instance = c->instance;
    if ((!instance->kernels && !instance_choose_kernels(instance, error)) ||
        !placement_threads(request, &c->host, error))
        return false;
    rates_mark_types(&instance->description, c->types);
    c->rates->cpu_measured = calibrate(c, DEVICE_HOST, true);
    for (int device = 1; device < MAX_DEVICES; device++)
        c->rates->gpu[device].measured = calibrate(c, device, device <= request->gpu_count);
    workers_free(&c->host.workers);
    /* Rates that are not kept would differ at the next start. */
    bool lost = c->changed && !rates_file_save(&c->file);
    if (lost && instance->options->hot_experts == HOT_EXPERTS_FROZEN && !instance->options->measure)
        *c->rates = rates_assumed();
    return true;
}

bool instance_calibrate(struct instance *instance, struct placement_request *request, struct error *error) {
    const struct daemon_options *options = instance->options;
    struct calibration c = {.instance = instance, .rates = &instance->rates};
    instance->rates = rates_assumed();
    request->rates = &instance->rates;
    if (options->hot_experts != HOT_EXPERTS_OFF) {
        char *counts_path = expert_counts_path(&instance->description, options->expert_counts);
        rates_file_open(&c.file, counts_path);
        free(counts_path);
    }
    /* Without a GPU there is no work to split, and the rates serve only the plan's estimates. */
    bool large = model_bytes(&instance->description) >= MIN_MEASURED_BYTES;
    bool permitted = c.file.path || options->hot_experts == HOT_EXPERTS_LEARN;
    c.may_measure = large && request->gpu_count && permitted;
    bool ok = !(c.file.records || c.may_measure || options->measure) || calibrate_all(&c, request, error);
    rates_file_close(&c.file);
    return ok;
}
