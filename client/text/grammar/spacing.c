/* Learns a reply's white space. The members of an object or an array are all on one line, or each on its own. */
#include "client/text/grammar/spacing.h"

enum { USUAL_INDENT = 2 };

static bool is_opener(int byte) {
    return byte == '{' || byte == '[';
}

static int line_depth(const struct spacing_place *place, uint8_t next) {
    int depth = place->depth - (place->depth && is_closer(next));
    return depth < SPACING_DEPTHS ? depth : SPACING_DEPTHS - 1;
}

static void learn(const struct spacing_place *place, struct spacing_habits *habits, uint8_t next) {
    struct gap gap = {place->gap.lines, place->gap.blanks, true};
    if (gap.lines) habits->indent[line_depth(place, next)] = gap;
    if (!is_closer(next) && !(place->last == ',' && gap.lines)) habits->after[place->last] = gap;
}

void spacing_advance(struct spacing_place *place, struct spacing_habits *habits, uint8_t byte, bool free_text) {
    if (!free_text && is_gap_byte(byte)) {
        if (byte == '\n') place->gap.lines++, place->gap.blanks = 0;
        if (byte != '\n') place->gap.blanks++;
        if (byte == '\t' && habits) habits->tabs = true;
        return;
    }
    if (!free_text) {
        if (habits) learn(place, habits, byte);
        if (is_opener(place->last)) place->multiline |= place->gap.lines > 0;
        if (is_opener(byte)) place->depth++, place->arrays = place->arrays << 1 | (byte == '['), place->multiline <<= 1;
        if (is_closer(byte) && place->depth) place->depth--, place->arrays >>= 1, place->multiline >>= 1;
        if (byte == ':' || byte == ',' || is_opener(byte)) place->after_colon = byte == ':';
    }
    place->last = free_text ? '"' : byte;
    place->gap = (struct gap){0};
}

static struct gap new_line(const struct spacing_place *place, const struct spacing_habits *habits, uint8_t next) {
    int depth = line_depth(place, next), shown = depth;
    while (shown && !habits->indent[shown].known) shown--;
    if (habits->indent[depth].known) return habits->indent[depth];
    if (shown || !depth)
        return (struct gap){1, (uint8_t)(depth ? habits->indent[shown].blanks * depth / shown : 0), true};
    int step = habits->tabs ? 1 : place->gap.blanks > USUAL_INDENT * depth ? 2 * USUAL_INDENT : USUAL_INDENT;
    return (struct gap){1, (uint8_t)(step * depth), place->gap.blanks > 0};
}

struct gap spacing_expect(const struct spacing_place *place, const struct spacing_habits *habits, uint8_t next) {
    struct gap usual = habits->after[place->last];
    if (place->depth && place->gap.lines) return new_line(place, habits, next);
    if (is_opener(place->last)) {
        struct gap like = usual.known ? usual : habits->after['{'];
        struct gap gap = like.lines || !like.known ? new_line(place, habits, next) : like;
        gap.known &= usual.known;
        return gap;
    }
    if ((place->last == ',' || is_closer(next)) && place->multiline & 1) return new_line(place, habits, next);
    if (is_closer(next)) return (struct gap){.known = true};
    if (usual.known) return usual;
    bool spaced = place->last == ':' || place->last == ',';
    return (struct gap){0, spaced, spaced || next == ','};
}
