/* kmoe-convert megatron: a file for each rank, and then the one that names the iteration. */
#include <stdlib.h>

#include "daemon/convert/commands.h"
#include "daemon/convert/megatron/layout.h"

#define RANK_FILE(rank) "iter_0000001/mp_rank_" rank "/model_optim_rng.pt"

static int count_ranks(const struct megatron_options *o) {
    return o->tensor_ranks * o->pipeline_ranks * o->expert_ranks;
}

/* Ranks that read the same layers follow one another, so the page cache may still have those. */
static void lay_out(const void *context, int file, struct output *output) {
    const struct megatron_layout *layout = context;
    const struct megatron_options *o = layout->options;
    if (file == count_ranks(o)) {
        struct bytes iteration = {0};
        bytes_print(&output->name, MEGATRON_MARKER);
        bytes_print(&iteration, "1");
        output_add_bytes(output, &iteration);
        return;
    }
    struct rank rank = {file % o->tensor_ranks, file / o->tensor_ranks / o->expert_ranks,
                        file / o->tensor_ranks % o->expert_ranks};
    char name[48];
    int used = snprintf(name, sizeof name, "%02d", rank.tensor);
    if (o->pipeline_ranks > 1) used += snprintf(name + used, sizeof name - used, "_%03d", rank.pipeline);
    if (o->expert_ranks > 1) snprintf(name + used, sizeof name - used, "_%03d", rank.expert);
    bytes_print(&output->name, RANK_FILE("%s"), name);
    megatron_lay_out_rank(layout, rank, output);
}

/* Those that differ from their defaults. */
static void show_options(const struct convert_options *options, struct bytes *text) {
    bytes_print(text, "megatron");
    for (const struct option_spec *option = megatron_options; option->name; option++) {
        const void *member = (const char *)options + option->offset;
        if (option->kind == OPTION_FLAG && *(const bool *)member) bytes_print(text, " --%s", option->name);
        if (option->kind == OPTION_TEXT && *(char *const *)member)
            bytes_print(text, " --%s %s", option->name, *(char *const *)member);
        if (option->kind == OPTION_INT &&
            *(const int *)member != (option->fallback ? strtol(option->fallback, NULL, 10) : OPTION_UNSET))
            bytes_print(text, " --%s %d", option->name, *(const int *)member);
    }
}

bool convert_to_megatron(const struct convert_options *options, conversion_user *use, struct error *error) {
    struct description description;
    struct checkpoint *source = source_open(options->input, &description, error);
    if (!source) return false;
    struct megatron_layout layout;
    struct bytes shown = {0};
    show_options(options, &shown);
    bool ok = megatron_layout_make(&layout, &description, &options->megatron, error) &&
              (!shown.failed || fail_memory(error)) &&
              use(&(struct conversion){source,
                                       count_ranks(&options->megatron) + 1,
                                       lay_out,
                                       &layout,
                                       options->output,
                                       "kmoe-convert",
                                       {RANK_FILE("*")},
                                       (char *)shown.data},
                  &description, options, error);
    bytes_free(&shown);
    free(layout.slots);
    description_free(&description);
    checkpoint_close(source);
    return ok;
}
