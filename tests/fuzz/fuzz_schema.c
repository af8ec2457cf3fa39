/* A JSON Schema: compiled, and walked at random with a token for each byte. A mask must always leave a way on, and a
 * finished text must be JSON. Looking ahead for drafts must change no mask, and give the masks that the reply then
 * meets. */
#include <string.h>

#include "client/text/grammar/grammar.h"
#include "client/text/json/read.h"
#include "tests/fuzz/bytes.h"
#include "tests/fuzz/trials.h"

enum { STEPS = 60, DRAFTS = 4 };

struct drafted_bytes {
    int count, next;
    uint8_t ids[DRAFTS], masks[DRAFTS][BYTES / 8];
};

/* The guesser's drafts and, where it has none, any byte, as a daemon might propose. */
static void look_ahead(struct grammar_matcher *matcher, struct grammar_guesser *guesser, const uint8_t *mask,
                       struct drafted_bytes *drafts, unsigned *seed) {
    struct error error;
    *drafts = (struct drafted_bytes){0};
    if (!grammar_look_ahead(guesser)) return;
    for (; drafts->count < DRAFTS; mask = drafts->masks[drafts->count++]) {
        struct grammar_guess guess = grammar_guess(guesser);
        require(guess.id >= 0 && guess.id < BYTES && guess.chance >= 0 && guess.chance <= 1);
        uint8_t id = drafts->ids[drafts->count] = guess.chance > 0 ? guess.id : ' ' + rand_r(seed) % 96;
        if (!grammar_draft(guesser, id) || !grammar_mask(matcher, drafts->masks[drafts->count], BYTES / 8, &error))
            break;
        require(mask[id / 8] >> id % 8 & 1);
    }
    grammar_look_back(guesser);
}

static void walk(struct grammar_matcher *matcher, struct grammar_guesser *guesser, unsigned seed) {
    char text[STEPS];
    struct drafted_bytes drafts = {0};
    struct error error;
    for (size_t length = 0; length < STEPS; length++) {
        uint8_t mask[BYTES / 8], again[BYTES / 8], allowed[BYTES];
        if (!grammar_mask(matcher, mask, sizeof mask, &error)) return;
        require(!drafts.next || !memcmp(mask, drafts.masks[drafts.next - 1], sizeof mask));
        if (drafts.next == drafts.count) {
            look_ahead(matcher, guesser, mask, &drafts, &seed);
            require(grammar_mask(matcher, again, sizeof again, &error) && !memcmp(mask, again, sizeof mask));
        }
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
        if (drafts.next < drafts.count && rand_r(&seed) % 4)
            id = drafts.ids[drafts.next++];
        else
            drafts.count = drafts.next = 0;
        grammar_guesser_learn(guesser, id);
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
    struct grammar_guesser *guesser = matcher ? grammar_guesser_create(matcher, &error) : NULL;
    if (guesser) walk(matcher, guesser, (unsigned)size);
    grammar_guesser_free(guesser);
    grammar_matcher_free(matcher);
    grammar_free(grammar);
    json_object_put(schema);
    return 0;
}
