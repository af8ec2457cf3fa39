/* One way of splitting has many spellings, so pre-tokenizers are compared by where they cut a text. */
#include "daemon/convert/gguf/pre_tokenizer.h"

#include <oniguruma.h>
#include <stdio.h>

/* Any two that patterns.c tells apart cut this differently. */
static const char probe[] =
    "It's IT'S we'Ll camelCase HTTPServer snake_case x1 12345678 3.14159 \xc2\xbd\xd9\xa3 a  b   c\t\td \t e\n\n\nf \n "
    "g\r\n"
    "h.\n/i:/\n//j ...k (l) $m +n<=>~o|^ `p` \"q\" @r #1 -s ?! \xe2\x82\xac"
    "5 \xe2\x80\x9ct\xe2\x80\x9d u\xc2\xa0v "
    "cafe\xcc\x81s \xc3\x89t\xc3\xa9 \xd0\x9c\xd0\xb8\xd1\x80 "
    "\xe0\xa4\xb9\xe0\xa4\xbf\xe0\xa4\x82\xe0\xa4\xa6\xe0\xa5\x80 "
    "w\xe4\xb8\xad\xe6\x96\x87x \xe6\x97\xa5\xe6\x9c\xac\xe3\x81\xae\xe3\x82\xab\xe3\x83\x8a\xef\xbc\x8c\xe3\x80\x82y"
    "\xed\x95\x9c\xea\xb8\x80z \xd7\xa9\xd7\x9c \xf0\x9f\x98\x80\xf0\x9f\x9a\x80"
    "A 7 88  9\n    end  ";

enum { PROBE_BYTES = sizeof probe - 1, MAX_RETRIES = 1000000 };

/* Whether a part begins at each byte. */
struct cuts {
    bool at[PROBE_BYTES + 1];
};

/* Cuts one part at both ends of each match, or of each run of them. Returns the bytes that matched, or -1. */
static int cut_part(OnigRegex regex, OnigRegion *region, int first, int end, bool joins_runs, struct cuts *cuts) {
    const OnigUChar *start = (const OnigUChar *)probe + first, *stop = (const OnigUChar *)probe + end;
    int matched = 0;
    for (int at = 0; first + at < end; at = region->end[0]) {
        int found = onig_search(regex, start, stop, start + at, stop, region, ONIG_OPTION_NONE);
        if (found == ONIG_MISMATCH) break;
        if (found < 0 || region->end[0] == found) return -1;
        cuts->at[first + found] = !(joins_runs && at && found == at);
        cuts->at[first + region->end[0]] = true;
        matched += region->end[0] - found;
    }
    return matched;
}

/* False for a step that does more than cut. */
static bool apply(const char *pattern, Kmoe__SplitBehavior behavior, bool invert, struct cuts *cuts) {
    bool keeps_matches = behavior == KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_REMOVED && invert;
    bool joins_runs = behavior == KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_CONTIGUOUS;
    OnigRegex regex = NULL;
    OnigRegion *region = onig_region_new();
    const OnigUChar *source = (const OnigUChar *)pattern;
    bool ok = region && (keeps_matches || joins_runs || behavior == KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_ISOLATED) &&
              onig_new(&regex, source, source + strlen(pattern), ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                       ONIG_SYNTAX_DEFAULT, NULL) == ONIG_NORMAL;
    for (int first = 0, end = 1; ok && end <= PROBE_BYTES; end++) {
        if (!cuts->at[end]) continue;
        int matched = cut_part(regex, region, first, end, joins_runs, cuts);
        ok = matched >= (keeps_matches ? end - first : 0);
        first = end;
    }
    onig_free(regex);
    if (region) onig_region_free(region, 1);
    return ok;
}

static struct cuts uncut(void) {
    struct cuts cuts = {{true}};
    cuts.at[PROBE_BYTES] = true;
    return cuts;
}

static bool cuts_alike(const struct pre_tokenizer *known, const struct cuts *wanted) {
    struct cuts cuts = uncut();
    for (const char *const *pattern = known->patterns; *pattern; pattern++)
        if (!apply(*pattern, KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_ISOLATED, false, &cuts)) return false;
    return memcmp(&cuts, wanted, sizeof cuts) == 0;
}

/* Of those that cut alike, the one that also treats whole words alike, and then a BOS. */
bool pre_tokenizer_name(const Kmoe__Tokenizer *tokenizer, char *name, size_t size) {
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    onig_initialize(&encoding, 1);
    onig_set_retry_limit_in_search(MAX_RETRIES);
    struct cuts wanted = uncut();
    for (size_t i = 0; i < tokenizer->n_pre_tokenizers; i++) {
        const Kmoe__TextStep *step = tokenizer->pre_tokenizers[i];
        if (step->kind != KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_SPLIT ||
            !apply(step->pattern, step->behavior, step->invert, &wanted))
            return false;
    }
    int best = -1;
    const struct pre_tokenizer *known;
    for (size_t i = 0; (known = pre_tokenizer_at(i)); i++) {
        int score =
            2 * (known->whole_words == tokenizer->whole_words) + (known->adds_bos == (tokenizer->n_prefix_ids > 0));
        if (score <= best || !cuts_alike(known, &wanted)) continue;
        best = score;
        snprintf(name, size, "%.*s", (int)strcspn(known->names, " "), known->names);
    }
    return best >= 0;
}
