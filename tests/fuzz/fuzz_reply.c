/* A model's reply, through the parser: two bytes choose the dialect and the setting, and the rest is the text.
 * Whole and in pieces it must give the same, and reply_trace aborts unless each finished call is a JSON object. */
#include "client/text/tokenizer.h"
#include "tests/fuzz/trials.h"
#include "tests/unit/replies.h"

#define TOOLS "{'f': {'properties': {'s': {'type': 'string'}, 'n': {'type': 'number'}, 'r': {'$ref': '#'}}}, 'g': null}"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2 || !dialect_at(data[0])) return 0;
    struct reply_trial trial = {
        dialect_at(data[0]), data[1] & 3, data[1] & 4 ? NULL : TOOLS, data[1] & 8, data[1] & 16, data[1] & 32, 0, 0};
    struct span text = {(const char *)data + 2, size - 2};
    text.length = utf8_valid_length(text);
    char *whole = reply_trace(&trial, text);
    trial.step = 1 + (data[1] >> 6);
    char *streamed = reply_trace(&trial, text);
    require(!strcmp(whole, streamed));
    free(whole);
    free(streamed);
    return 0;
}
