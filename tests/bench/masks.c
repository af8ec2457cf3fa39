/* Microseconds for a grammar's mask at each token of a reply, with the vocabulary of the daemon at ENDPOINT. Each reply
 * starts from a new grammar, as a request does. */
#include <stdio.h>

#include "client/text/grammar/grammar.h"
#include "client/text/json/read.h"
#include "client/text/tokenizer.h"
#include "proto/support/clock.h"

#define STORY                                                                                                          \
    "The ferry left Dover at dawn, and by noon the \\\"Étoile\\\" had seen neither gull nor sail. 今天天气很好。"

enum { MAX_TOKENS = 1024, MASK_BYTES = 1 << 17 };

static const struct {
    const char *name, *schema, *reply;
} cases[] = {
    {"any JSON", "{}", "{\"title\": \"At sea\", \"pages\": [1, 22.5, null], \"text\": \"" STORY "\"}"},
    {"a tool's arguments",
     "{'properties': {'path': {'type': 'string'}, 'line': {'type': 'integer', 'minimum': 1}, 'mode': {'enum': "
     "['insert', 'replace']}, 'text': {'type': 'string'}}, 'required': ['path', 'text']}",
     "{\"path\": \"src/main.c\", \"line\": 120, \"mode\": \"replace\", \"text\": \"" STORY "\"}"},
    {"formats and patterns",
     "{'type': 'array', 'items': {'properties': {'when': {'format': 'date-time'}, 'mail': {'format': 'email'}, "
     "'code': {'pattern': '^[A-Z]{2}[0-9]+$'}}}}",
     "[{\"when\": \"2024-02-29T12:30:00Z\", \"mail\": \"first.last@example.org\", \"code\": \"AB1234\"}]"},
    {"a string of bounded length", "{'type': 'string', 'minLength': 20, 'maxLength': 120}", "\"" STORY "\""},
};

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool measure(size_t index, struct kmoe_tokenizer *tokenizer, const struct grammar_vocabulary *vocabulary,
                    struct error *error) {
    static uint8_t mask[MASK_BYTES];
    const int32_t *ids;
    size_t count;
    if (kmoe_tokenize(tokenizer, cases[index].reply, strlen(cases[index].reply), 0, &ids, &count))
        return fail(error, "%s", tokenizer->error.message);
    struct json_object *schema = json_tokener_parse(cases[index].schema);
    struct grammar *grammar = grammar_create();
    struct grammar_matcher *matcher = NULL;
    bool ok = grammar && grammar_finish(grammar, grammar_json(grammar, schema, false), error) &&
              (matcher = grammar_matcher_create(grammar, vocabulary, error));
    double times[MAX_TOKENS], sum = 0;
    for (size_t i = 0; ok && i < count; i++) {
        double start = clock_seconds();
        ok = grammar_mask(matcher, mask, (tokenizer->message->n_piece_lengths + 7) / 8, error) &&
             grammar_accept(matcher, ids[i], error);
        sum += times[i] = (clock_seconds() - start) * 1e6;
    }
    if (ok) {
        qsort(times, count, sizeof *times, compare);
        printf("%-28s %6zu %8.1f %8.0f %8.0f\n", cases[index].name, count, times[count / 2], sum / (double)count,
               times[count - 1]);
    }
    grammar_matcher_free(matcher);
    grammar_free(grammar);
    json_object_put(schema);
    return ok;
}

int main(int argc, char **argv) {
    struct kmoe *client = argc == 2 ? kmoe_open(argv[1]) : NULL;
    struct kmoe_tokenizer *tokenizer = NULL;
    struct grammar_vocabulary *vocabulary = NULL;
    struct error error = {"usage: masks ENDPOINT"};
    bool ok = client && (!kmoe_tokenizer_open(client, &tokenizer) || fail(&error, "%s", kmoe_message(client)));
    double start = clock_seconds();
    ok = ok && (vocabulary = grammar_vocabulary_create(tokenizer, &error));
    if (ok)
        printf("%zu tokens, indexed in %.0f ms\n%-28s %6s %8s %8s %8s\n", tokenizer->message->n_piece_lengths,
               (clock_seconds() - start) * 1e3, "", "masks", "median", "mean", "worst");
    for (size_t i = 0; ok && i < sizeof cases / sizeof *cases; i++) ok = measure(i, tokenizer, vocabulary, &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    grammar_vocabulary_free(vocabulary);
    kmoe_tokenizer_close(tokenizer);
    kmoe_close(client);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
