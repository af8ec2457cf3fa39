/* kmoe pull. */
#include <stdlib.h>

#include "client/cli/command.h"
#include "client/cli/hub/hub.h"

static int run_pull(const struct invocation *call) {
    const struct pull_options *options = call->options;
    if (!call->operand_count)
        return usage_error(call, "pull needs a model's name, as in: kmoe pull unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M");
    struct hub_name name;
    if (!hub_name_parse(call->operands[0], options->revision, &name, call->error)) return EXIT_USAGE;
    cancel_on_signals(call->client);
    struct path model;
    if (!hub_pull(&name, options, was_signalled, &model, call->error)) return EXIT_FAILURE;
    puts(model.text);
    return EXIT_SUCCESS;
}

const struct command pull_command = {
    .name = "pull",
    .synopsis = "ORG/NAME[@REVISION][:QUANT] [OPTION]...",
    .summary = "Download a model into the Hugging Face cache, and print its path",
    .options = (const struct option_spec[]){PULL_OPTIONS(0), {0}},
    .options_size = sizeof(struct pull_options),
    .max_operands = 1,
    .run = run_pull,
};
