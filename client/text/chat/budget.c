/* The thinking budget: once it is spent, the reasoning is closed in the model's place. */
#include <stdio.h>

#include "client/text/chat/run.h"

bool budget_is_spent(const struct chat_run_state *run) {
    int64_t budget = run->turn->thinking_budget;
    return budget >= 0 && run->job->reply.reasoning_tokens >= budget && parser_is_reasoning(run->parser) &&
           !decoder_is_inside_character(run->decoder);
}

static bool closes_on_own_line(const char *template_source, const char *mark) {
    for (const char *at = template_source; (at = strstr(at, mark)); at++)
        if (at - template_source >= 2 && (at[-1] == '\n' || !memcmp(at - 2, "\\n", 2))) return true;
    return false;
}

/* The marks are written as the template will write them in the next turn, so that the prefix cache then has them. */
bool budget_close_reasoning(struct chat_run_state *run) {
    const struct chat_turn *turn = run->turn;
    const char *const *marks = turn->template->dialect->marks;
    char text[5 * MAX_MARK_LENGTH];
    if (turn->template->dialect->form == CALL_CHANNEL) {
        /* With tools the model chooses its next channel, unless it has used that choice to reason again. */
        bool chooses = turn->tools && (!run->closings || turn->tool_choice == TOOLS_REQUIRED);
        snprintf(text, sizeof text, "%s%sassistant%s%s%s", marks[MARK_END], marks[MARK_START], marks[MARK_CHANNEL],
                 chooses ? "" : "final", chooses ? "" : marks[MARK_MESSAGE]);
    } else {
        const char *mark = marks[MARK_THINK_CLOSE];
        snprintf(text, sizeof text, "%s%s", closes_on_own_line(turn->template->source, mark) ? "\n" : "", mark);
    }
    run->closings++;
    struct array ids = {0};
    bool ok =
        !tokenizer_encode(turn->model->tokenizer, span_of(text), KMOE_TEXT_CONTROL | TEXT_LATER_PART, &ids, run->error);
    for (size_t i = 0; ok && i < ids.count; i++) ok = run_feed(run, ((const int32_t *)ids.items)[i]);
    array_free(&ids);
    return ok;
}
