/* Properties of the tokenizer and the decoder, over seeded random vocabularies and texts. */
#include <setjmp.h>
#include <stdarg.h>
#include <utf8proc.h>

#include "client/text/tokenizer.h"

#undef fail
#include <cmocka.h>

enum { BYTES = 256, MERGES = 40, TOKENS = BYTES + MERGES, LONGEST = 8, TEXT = 60 };

/* Ids below BYTES are those bytes. The others join earlier tokens over the letters a to c. */
static struct {
    char texts[TOKENS][LONGEST + 1], pieces[TOKENS * LONGEST];
    uint32_t lengths[TOKENS], merges[MERGES][3];
    uint8_t kinds[TOKENS];
    float scores[TOKENS];
    Kmoe__Tokenizer message;
} made;
static struct error error;

static int below(int limit) {
    return rand() % limit;
}

static uint32_t random_part(uint32_t id) {
    int choice = below(3 + (int)id - BYTES);
    return choice < 3 ? 'a' + choice : BYTES + choice - 3;
}

static void make_vocabulary(bool scores) {
    memset(&made, 0, sizeof made);
    size_t bytes = 0;
    for (uint32_t id = 0; id < TOKENS; id++) {
        made.texts[id][0] = (char)id;
        made.lengths[id] = 1;
        while (id >= BYTES && made.lengths[id] == 1) {
            uint32_t left = random_part(id), right = random_part(id);
            if (made.lengths[left] + made.lengths[right] > LONGEST) continue;
            memcpy(mempcpy(made.texts[id], made.texts[left], made.lengths[left]), made.texts[right],
                   made.lengths[right]);
            made.lengths[id] = made.lengths[left] + made.lengths[right];
            memcpy(made.merges[id - BYTES], (uint32_t[]){left, right, id}, sizeof *made.merges);
        }
        made.scores[id] = (float)-below(10); /* with ties */
        memcpy(made.pieces + bytes, made.texts[id], made.lengths[id]);
        bytes += made.lengths[id];
    }
    Kmoe__Tokenizer *message = &made.message;
    kmoe__tokenizer__init(message);
    message->pieces = (ProtobufCBinaryData){bytes, (uint8_t *)made.pieces};
    message->kinds = (ProtobufCBinaryData){TOKENS, made.kinds};
    message->piece_lengths = made.lengths;
    message->n_piece_lengths = TOKENS;
    message->merges = (uint32_t *)made.merges;
    message->n_merges = scores ? 0 : 3 * MERGES;
    message->scores = made.scores;
    message->n_scores = scores ? TOKENS : 0;
    message->byte_level = true;
    message->unknown_id = -1;
}

/* Sends the message over the wire, where `damage` bytes change. */
static struct kmoe_tokenizer *receive(int damage) {
    uint8_t wire[8192];
    int size = (int)kmoe__tokenizer__pack(&made.message, wire);
    for (int i = 0; i < damage; i++) wire[below(size)] = (uint8_t)below(256);
    Kmoe__Tokenizer *message = kmoe__tokenizer__unpack(NULL, (size_t)size, wire);
    return message ? tokenizer_create(message, &error) : NULL;
}

/* The token that two join into, or -1. */
static int32_t naive_join(uint32_t left, uint32_t right, float *cost) {
    for (int32_t id = BYTES; id < TOKENS; id++) {
        const uint32_t *merge = made.merges[id - BYTES];
        bool spelled = !strncmp(made.texts[id], made.texts[left], made.lengths[left]) &&
                       !strcmp(made.texts[id] + made.lengths[left], made.texts[right]);
        *cost = made.message.n_scores ? -made.scores[id] : (float)id;
        if (made.message.n_scores ? spelled : merge[0] == left && merge[1] == right) return id;
    }
    return -1;
}

static size_t naive_encode(const char *text, size_t count, int32_t *ids) {
    for (size_t i = 0; i < count; i++) ids[i] = (uint8_t)text[i];
    for (;; count--) {
        size_t place = 0;
        int32_t best = -1;
        float min = 0, cost;
        for (size_t i = 0; i + 1 < count; i++) {
            int32_t id = naive_join(ids[i], ids[i + 1], &cost);
            if (id < 0 || (best >= 0 && cost >= min)) continue;
            best = id;
            place = i;
            min = cost;
        }
        if (best < 0) return count;
        ids[place] = best;
        memmove(ids + place + 1, ids + place + 2, (count - place - 2) * sizeof *ids);
    }
}

static void joins_as_the_definition_says(void **state) {
    (void)state;
    srand(1);
    size_t joins = 0;
    for (int round = 0; round < 400; round++) {
        make_vocabulary(round % 2);
        struct kmoe_tokenizer *tokenizer = receive(0);
        for (int trial = 0; trial < 4; trial++) {
            char text[TEXT];
            size_t length = (size_t)below(TEXT), count;
            for (size_t i = 0; i < length; i++) text[i] = (char)('a' + below(trial + 1));
            int32_t expected[TEXT];
            const int32_t *ids;
            assert_int_equal(kmoe_tokenize(tokenizer, text, length, 0, &ids, &count), KMOE_OK);
            assert_int_equal(count, naive_encode(text, length, expected));
            assert_memory_equal(ids, expected, count * sizeof *ids);
            joins += length - count;
        }
        kmoe_tokenizer_close(tokenizer);
    }
    assert_true(joins > 10000);
}

static bool is_utf8(const char *text, size_t length) {
    return utf8proc_decompose((const uint8_t *)text, (utf8proc_ssize_t)length, NULL, 0, 0) >= 0;
}

/* Each byte is a token, and each part that comes out must be whole characters. */
static size_t decode_bytes(struct kmoe_decoder *decoder, const uint8_t *bytes, size_t count, char *text) {
    size_t total = 0, length;
    for (size_t i = 0; i <= count; i++, total += length) {
        const char *part = i < count ? kmoe_decode(decoder, bytes[i], &length) : kmoe_decode_end(decoder, &length);
        assert_true(is_utf8(part, length));
        memcpy(text + total, part, length + 1);
    }
    return total;
}

static void decoding_keeps_characters_whole(void **state) {
    (void)state;
    srand(2);
    make_vocabulary(false);
    struct kmoe_tokenizer *tokenizer = receive(0);
    struct kmoe_decoder *decoder = kmoe_decoder_open(tokenizer, 0);
    char text[3 * TEXT + 1];
    uint8_t bytes[TEXT];
    for (int round = 0; round < 2000; round++) {
        size_t count = 0;
        while (count + 4 <= TEXT) {
            int32_t character = below(0x110000) >> below(16);
            if (utf8proc_codepoint_valid(character)) count += (size_t)utf8proc_encode_char(character, bytes + count);
        }
        assert_int_equal(decode_bytes(decoder, bytes, count, text), count);
        assert_memory_equal(text, bytes, count);
        for (int i = 0; i < 8; i++) bytes[below((int)count)] = (uint8_t)below(256);
        assert_true(decode_bytes(decoder, bytes, count, text) >= count);
    }

#define BAD "\xef\xbf\xbd"
    static const char *const cases[][2] = {
        {"x\xf0\x9f\x99", "x" BAD},    {"\xf0\x9f\x99x", BAD "x"},    {"\xe4\xc3\xa9", BAD "\xc3\xa9"},
        {"\xc0\xaf", BAD BAD},         {"\xed\xa0\x80", BAD BAD BAD}, {"\xe0\x9f\xbf", BAD BAD BAD},
        {"\xf4\x90\x80", BAD BAD BAD}, {"\xf0\x8f\xbf", BAD BAD BAD},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        decode_bytes(decoder, (const uint8_t *)cases[i][0], strlen(cases[i][0]), text);
        assert_string_equal(text, cases[i][1]);
    }
    assert_string_equal(kmoe_decode(decoder, TOKENS, NULL), "");
    assert_string_equal(kmoe_decode(decoder, -1, NULL), "");
    kmoe_decoder_close(decoder);
    kmoe_tokenizer_close(tokenizer);
}

static void a_damaged_tokenizer_is_refused_or_stays_within_its_ids(void **state) {
    (void)state;
    srand(3);
    int usable = 0, rounds = 3000;
    for (int round = 0; round < rounds; round++) {
        make_vocabulary(round % 2);
        made.message.byte_level = round % 4 < 2;
        struct kmoe_tokenizer *tokenizer = receive(1 + below(3));
        if (!tokenizer) continue;
        const char text[] = "abcabcaabbccacb \xe4\xbd\xa0";
        const int32_t *ids;
        size_t count;
        assert_int_equal(kmoe_tokenize(tokenizer, text, sizeof text, KMOE_TEXT_PREFIX, &ids, &count), KMOE_OK);
        for (size_t i = 0; i < count; i++) assert_in_range(ids[i], 0, tokenizer->pieces.count - 1);
        kmoe_tokenizer_close(tokenizer);
        usable++;
    }
    assert_in_range(usable, 100, rounds - 100);
}

static void a_step_from_a_later_release_is_refused(void **state) {
    (void)state;
    make_vocabulary(false);
    Kmoe__TextStep step = KMOE__TEXT_STEP__INIT, *list = &step;
    step.kind = KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_SPLIT + 1;
    made.message.pre_tokenizers = &list;
    made.message.n_pre_tokenizers = 1;
    assert_null(receive(0));
    assert_non_null(strstr(error.message, "this client does not know"));
    made.message.pre_tokenizers = NULL;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(joins_as_the_definition_says),
        cmocka_unit_test(decoding_keeps_characters_whole),
        cmocka_unit_test(a_damaged_tokenizer_is_refused_or_stays_within_its_ids),
        cmocka_unit_test(a_step_from_a_later_release_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
