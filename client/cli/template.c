/* kmoe template: the prompt for a chat request. */
#include <json.h>

#include "client/cli/command.h"
#include "client/cli/input.h"
#include "client/text/chat/turn.h"

struct template_options {
    char *template;
    bool as_served, ids;
};

static void print_prompt(const struct chat_turn *turn, bool ids) {
    if (!ids) {
        fwrite(chat_prompt_text(turn).bytes, 1, chat_prompt_text(turn).length, stdout);
        return;
    }
    putchar('[');
    for (size_t i = 0; i < turn->ids.count; i++) printf(i ? ", %d" : "%d", ((const int32_t *)turn->ids.items)[i]);
    puts("]");
}

static int run_template(const struct invocation *call) {
    const struct template_options *options = call->options;
    struct chat *chat = chat_open(options->template, call->error);
    struct input input = {0};
    struct chat_failure failure;
    struct chat_turn *turn = NULL;
    if (chat && input_read(call->operand_count ? call->operands[0] : "-", &input, call->error)) {
        struct json_object *request = chat_parse((struct span){input.bytes, input.length}, &failure);
        enum chat_input form = options->as_served || options->ids ? CHAT_DRY_RUN : CHAT_TEMPLATE;
        if (request) turn = chat_prepare(chat, call->client, request, form, &failure);
        if (turn) print_prompt(turn, options->ids);
        if (!turn) *call->error = failure.error;
        json_object_put(request);
    }
    int status = turn ? EXIT_SUCCESS : EXIT_FAILURE;
    chat_turn_free(turn);
    chat_close(chat);
    free(input.bytes);
    return status;
}

#define OPTION(member) offsetof(struct template_options, member)
static const struct option_spec table[] = {
    {"chat-template", OPTION_PATH, OPTION(template), "FILE", .help = "Use this Jinja template in place of the model's"},
    {"as-served", OPTION_FLAG, OPTION(as_served),
     .help = "Show what the gateway sends, which supplies what the template has no place for"},
    {"ids", OPTION_FLAG, OPTION(ids), .help = "Print that prompt's token ids as a JSON array"},
    {0},
};

const struct command template_command = {
    .name = "template",
    .synopsis = "[FILE] [OPTION]...",
    .summary = "Print the prompt for an OpenAI chat request, from a file or standard input",
    .options = table,
    .options_size = sizeof(struct template_options),
    .max_operands = 1,
    .run = run_template,
};
