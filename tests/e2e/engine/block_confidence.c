/* For test_block_drafters.py: prints the confidence head's result for each draft of the block after some tokens. Draft
 * i follows token i, and so not the draft before it.
 *
 * Usage: block_confidence TOKENS [kmoed's options]. TOKENS holds int32s. */
#include <stdlib.h>

#include "daemon/instance.h"
#include "daemon/model/drafter.h"

enum { MAX_TOKENS = PAGE_TOKENS - MAX_BLOCK_ROWS };

static struct error error;

static void require(bool ok, const char *step) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", step, error.message);
    exit(EXIT_FAILURE);
}

static void run_block(struct model *model, const int32_t *tokens, int count) {
    const int32_t page = 0;
    struct batch_sequence sequence = {.tokens = tokens, .count = count - 1, .pages = &page, .window_pages = &page};
    require(model_forward(model, &sequence, 1, &error) && model_draft(model, &sequence, 1, false, &error),
            "the prompt");
    sequence.tokens += sequence.count;
    sequence.position = sequence.count;
    sequence.count = 1;
    sequence.outputs = model_drafter(model).block_drafts;
    require(model_draft_block(model, &sequence, 1, &error), "the block");
    for (int i = 0; i < sequence.outputs; i++) {
        float confidence;
        require(model_draft_logits(model, i, tokens[i], &confidence, &error), "the heads");
        printf("%.9g\n", (double)confidence);
    }
}

int main(int argc, char **argv) {
    static struct daemon_options options;
    static struct instance instance;
    int32_t tokens[MAX_TOKENS];
    require(argc > 2 && daemon_options_read(&options, argc - 2, argv + 2, &error), "the arguments");
    FILE *in = fopen(argv[1], "rb");
    int count = in ? (int)fread(tokens, sizeof *tokens, MAX_TOKENS, in) : 0;
    require(count >= MAX_BLOCK_ROWS && !fclose(in), "the tokens");
    instance_init(&instance, &options);
    require(instance_choose_kernels(&instance, &error) && instance_describe(&instance, NULL, &error) &&
                instance_load(&instance, &error),
            "loading");
    run_block(instance.model, tokens, count);
    instance_close(&instance);
    daemon_options_free(&options);
    return EXIT_SUCCESS;
}
