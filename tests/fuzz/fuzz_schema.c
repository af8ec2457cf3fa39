/* A JSON Schema: compiled, and walked at random with a token for each byte. A mask must always leave a way on, and a
 * finished text must be JSON. */
#include "client/text/grammar/grammar.h"
#include "client/text/json/read.h"
#include "tests/fuzz/bytes.h"
#include "tests/fuzz/trials.h"

enum { STEPS = 60 };

static void walk(struct grammar_matcher *matcher, unsigned seed) {
    char text[STEPS];
    struct error error;
    for (size_t length = 0; length < STEPS; length++) {
        uint8_t mask[BYTES / 8], allowed[BYTES];
        if (!grammar_mask(matcher, mask, sizeof mask, &error)) return;
        int count = 0;
        for (int id = 0; id < BYTES; id++)
            if (mask[id / 8] >> id % 8 & 1) allowed[count++] = (uint8_t)id;
        require(count || grammar_may_end(matcher));
        if (grammar_may_end(matcher)) {
            struct json_object *value;
            require(json_read((struct span){text, length}, &value, &error));
            json_object_put(value);
        }
        if (!count) return;
        /* The low bytes end strings and numbers. */
        uint8_t id = allowed[rand_r(&seed) % (rand_r(&seed) % 3 || count < 6 ? count : 6)];
        require(grammar_accept(matcher, id, &error));
        text[length] = (char)id;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct grammar_vocabulary *vocabulary;
    static struct kmoe_tokenizer *tokenizer;
    struct error error = {""};
    if (!tokenizer) vocabulary = grammar_vocabulary_create(tokenizer = byte_tokenizer(""), &error);
    struct json_object *schema;
    if (!json_read((struct span){(const char *)data, size}, &schema, NULL)) return 0;
    struct grammar *grammar = grammar_create();
    bool ok = grammar_finish(grammar, grammar_json(grammar, schema, size % 8 == 0), &error);
    struct grammar_matcher *matcher = ok ? grammar_matcher_create(grammar, vocabulary, &error) : NULL;
    require(matcher || *error.message);
    if (matcher) walk(matcher, (unsigned)size);
    grammar_matcher_free(matcher);
    grammar_free(grammar);
    json_object_put(schema);
    return 0;
}
