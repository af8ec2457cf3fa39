/* Tells a GGUF model from a sidecar by its name, and which MTP file goes with a model. */
#include "proto/support/sidecar.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DRAFTER "@(mtp|dspark|dflash|eagle3)"
#define OTHER_DRAFTER "@(dspark|dflash|eagle3)"
#define QUANT_PATTERN "?(UD-)@(?([IT])Q[1-8]|BF16|F?(P)@(8|16|32)|MXFP[48]|NVFP4)*(_+([A-Z0-9]))"
#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define PART_ENDING "-" DIGITS "-of-" DIGITS ".gguf"

static bool matches(const char *pattern, const char *text) {
    return !fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD);
}

enum gguf_role gguf_role_of(const char *path) {
    const char *name = basename(path);
    if (*name == '.' || !matches("*.gguf", name)) return GGUF_ROLE_NONE;
    if (matches("*mmproj*", path) || matches("imatrix*", name) || matches(DRAFTER "[-_.]*", name))
        return GGUF_ROLE_SIDECAR;
    bool unsure =
        matches("*imatrix*", name) || matches("*[-_.]" DRAFTER "[-_.]*", name) || matches("?(*/)" DRAFTER "/*", path);
    return unsure ? GGUF_ROLE_UNSURE : GGUF_ROLE_MODEL;
}

struct quant_label gguf_quant_label(const char *path) {
    size_t ending = matches("*" PART_ENDING, path) ? strlen("-00001-of-00002.gguf")
                    : matches("*.gguf", path)      ? strlen(".gguf")
                                                   : 0;
    const char *end = path + strlen(path) - ending;
    struct quant_label label = {.start = (int)(end - path)}, word;
    for (const char *at = path; at < end; at++) {
        size_t prefix = strncasecmp(at, "UD-", 3) ? 0 : 3, length = prefix + strcspn(at + prefix, "-./");
        snprintf(word.text, sizeof word.text, "%.*s", (int)length, at);
        word.start = (int)(at - path);
        bool is_label = length < sizeof word.text && matches(QUANT_PATTERN, word.text);
        if (is_label) label = word;
        at += is_label ? length : strcspn(at, "-._/");
    }
    return label;
}

bool is_drafter_folder(const char *name) {
    return matches(DRAFTER, name);
}

bool gguf_may_draft(const char *path) {
    if (gguf_role_of(path) == GGUF_ROLE_NONE || matches("*@(mmproj|imatrix)*", basename(path))) return false;
    if (matches("*" PART_ENDING, path) && !matches("*-00001-of-" DIGITS ".gguf", path)) return false;
    return matches("?(*[-_.])" DRAFTER "[-_.]*", basename(path)) || matches("?(*/)" DRAFTER "/+([!/])", path);
}

bool gguf_may_be_mtp(const char *path) {
    return gguf_may_draft(path) && !matches("*" OTHER_DRAFTER "*", basename(path)) &&
           !matches("?(*/)" OTHER_DRAFTER "/+([!/])", path);
}

struct plain_name plain_model_name(const char *name, int length) {
    struct plain_name plain = {""};
    size_t used = 0, word = 0;
    for (int i = 0; i <= length; i++) {
        unsigned char byte = i < length ? name[i] : 0;
        if (isalnum(byte) || byte >= 0x80) {
            if (used + 1 < sizeof plain.text) plain.text[used++] = (char)tolower(byte);
            continue;
        }
        plain.text[used] = '\0';
        if (matches("@(" DRAFTER "|speculator|shared|draft|gguf)", plain.text + word)) plain.text[used = word] = '\0';
        word = used;
    }
    return plain;
}

static struct plain_name stem_of(const char *path) {
    return plain_model_name(basename(path), gguf_quant_label(basename(path)).start);
}

/* The first number in the label, as 4 in IQ4_XS. */
static int bits_of(const struct quant_label *label) {
    return *label->text ? (int)strtol(label->text + strcspn(label->text, "0123456789"), NULL, 10) : 8;
}

/* First the model's name. Then the bits nearest to the model's, within 4 to 8: with fewer, drafts are accepted less
 * often, and with more they only cost more. Then a "shared" file, which lacks the embedding and head that kmoe takes
 * from the model anyway. Then the model's own quantisation, and then the more bits. */
int mtp_file_rank(const char *model, const char *path) {
    struct quant_label own = gguf_quant_label(model), other = gguf_quant_label(path);
    int wanted = bits_of(&own) < 4 ? 4 : bits_of(&own) > 8 ? 8 : bits_of(&own), bits = bits_of(&other);
    int rank = !strcmp(stem_of(model).text, stem_of(path).text);
    rank = rank * 64 + 63 - (bits < 4 ? 32 - bits : abs(bits - wanted));
    rank = rank * 2 + matches("*[-_.]shared[-_.]*", basename(path));
    rank = rank * 2 + !strcasecmp(own.text, other.text);
    return rank * 2 + (bits >= wanted);
}
