/* The token cache gives the tokenizer's ids, keeps salts apart, and forgets what is old. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "client/text/chat/token_cache.h"

#undef fail
#include <cmocka.h>

enum { LETTERS = 26, CACHE_BYTES = 16 << 10 };

/* The letter 'a' + i has the id (i + shift) % LETTERS, so an id tells which tokenizer made it. */
static struct kmoe_tokenizer *shifted_tokenizer(int shift) {
    uint8_t pieces[LETTERS], kinds[LETTERS] = {0}, packed[256];
    uint32_t lengths[LETTERS];
    for (int i = 0; i < LETTERS; i++) pieces[(i + shift) % LETTERS] = (uint8_t)('a' + i), lengths[i] = 1;
    Kmoe__Tokenizer message = KMOE__TOKENIZER__INIT;
    message.pieces = (ProtobufCBinaryData){LETTERS, pieces};
    message.kinds = (ProtobufCBinaryData){LETTERS, kinds};
    message.piece_lengths = lengths;
    message.n_piece_lengths = LETTERS;
    message.byte_level = true;
    size_t size = kmoe__tokenizer__pack(&message, packed);
    struct kmoe_tokenizer *made = tokenizer_create(kmoe__tokenizer__unpack(NULL, size, packed), &(struct error){""});
    assert_non_null(made);
    return made;
}

/* The shift of the tokenizer that made the ids of text number `number`. */
static int shift_of(struct token_cache *cache, uint8_t salt, unsigned flags, unsigned number, size_t length) {
    static char text[CACHE_BYTES];
    for (size_t i = 0; i < length; i++, number /= LETTERS) text[i] = (char)('a' + number % LETTERS);
    struct array ids = {0};
    assert_true(token_cache_encode(cache, &(struct cache_salt){1, {salt}}, (struct span){text, length}, flags, &ids,
                                   &(struct error){""}));
    assert_int_equal(ids.count, length);
    const int32_t *items = ids.items;
    int shift = (items[0] + LETTERS - (text[0] - 'a')) % LETTERS;
    for (size_t i = 0; i < length; i++) assert_int_equal(items[i], (text[i] - 'a' + shift) % LETTERS);
    array_free(&ids);
    return shift;
}

static void test_hits_and_misses(void **state) {
    (void)state;
    struct kmoe_tokenizer *first = shifted_tokenizer(0), *second = shifted_tokenizer(1);
    struct token_cache cache;
    token_cache_init(&cache, first, CACHE_BYTES);
    for (unsigned number = 0; number < 2; number++) assert_int_equal(shift_of(&cache, 1, 0, number, 40), 0);
    assert_int_equal(shift_of(&cache, 1, 0, 0, CACHE_BYTES / 4), 0);
    cache.tokenizer = second;
    assert_int_equal(shift_of(&cache, 1, 0, 0, 40), 0);
    assert_int_equal(shift_of(&cache, 2, 0, 0, 40), 1);
    assert_int_equal(shift_of(&cache, 1, TEXT_LATER_PART, 0, 40), 1);
    assert_int_equal(shift_of(&cache, 1, 0, 0, CACHE_BYTES / 4), 1);
    for (unsigned number = 2; number < 1000; number++) {
        assert_int_equal(shift_of(&cache, 1, 0, number, 32 + number % 100), 1);
        assert_int_equal(shift_of(&cache, 1, 0, 0, 40), 0);
    }
    assert_int_equal(shift_of(&cache, 1, 0, 1, 40), 1);
    token_cache_free(&cache);
    kmoe_tokenizer_close(first);
    kmoe_tokenizer_close(second);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_hits_and_misses)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
