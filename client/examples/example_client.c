/* Prints the continuation of a prompt, through libkmoe.
 *
 *     cc example_client.c -o example $(pkg-config --cflags --libs kmoe)
 *     ./example "Once upon a time" [ENDPOINT]
 */
#include <kmoe.h>
#include <stdio.h>
#include <string.h>

static bool print_token(void *decoder, const struct kmoe_token *token) {
    size_t length;
    const char *text = kmoe_decode(decoder, token->id, &length);
    return fwrite(text, 1, length, stdout) == length && !fflush(stdout);
}

/* Returns what went wrong, or NULL. */
static const char *continue_text(struct kmoe *client, struct kmoe_tokenizer *tokenizer, const char *prompt) {
    const int32_t *ids;
    size_t count;
    if (kmoe_tokenize(tokenizer, prompt, strlen(prompt), KMOE_TEXT_PREFIX, &ids, &count))
        return kmoe_tokenizer_message(tokenizer);
    struct kmoe_decoder *decoder = kmoe_decoder_open(tokenizer, 0);
    if (!decoder) return "out of memory";
    struct kmoe_generate_options options = {.size = sizeof options, .max_tokens = 64};
    enum kmoe_result result = kmoe_generate(client, ids, count, &options, print_token, decoder, NULL);
    puts(kmoe_decode_end(decoder, NULL));
    kmoe_decoder_close(decoder);
    return result ? kmoe_message(client) : NULL;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s PROMPT [ENDPOINT]\n", argv[0]);
        return 2;
    }
    struct kmoe *client = kmoe_open(argv[2]);
    if (!client) {
        perror("kmoe_open");
        return 1;
    }
    struct kmoe_tokenizer *tokenizer;
    const char *problem =
        kmoe_tokenizer_open(client, &tokenizer) ? kmoe_message(client) : continue_text(client, tokenizer, argv[1]);
    if (problem) fprintf(stderr, "%s\n", problem);
    kmoe_tokenizer_close(tokenizer);
    kmoe_close(client);
    return problem ? 1 : 0;
}
