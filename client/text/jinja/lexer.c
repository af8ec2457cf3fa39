/* A template's source as tokens, with trim_blocks and lstrip_blocks as transformers sets them. */
#include "client/text/jinja/lexer.h"

#include <ctype.h>
#include <utf8proc.h>

#include "client/text/tokenizer.h"

struct lexer {
    struct work *work;
    const struct text *source; /* a NUL follows it */
    size_t at, counted;        /* work->line is that of byte `counted` */
    struct lexer_token **last;
};

static struct lexer_token *add_token(struct lexer *lexer, enum token_kind kind, size_t start, size_t end) {
    for (; lexer->counted < start; lexer->counted++) lexer->work->line += lexer->source->bytes[lexer->counted] == '\n';
    struct lexer_token *token = NEW(lexer->work, struct lexer_token, .kind = kind, .line = lexer->work->line,
                                    .spelling = text_slice(lexer->work, lexer->source, start, end));
    *lexer->last = token;
    lexer->last = &token->next;
    return token;
}

static bool take(struct lexer *lexer, const char *word) {
    bool found = !strncmp(lexer->source->bytes + lexer->at, word, strlen(word));
    if (found) lexer->at += strlen(word);
    return found;
}

static void skip_space(struct lexer *lexer) {
    for (size_t next = lexer->at; next < lexer->source->length && is_python_space(text_next(lexer->source, &next));)
        lexer->at = next;
}

/* The text from `start` to the tag at `tag`, less the white space that the tag removes. */
static void add_data(struct lexer *lexer, size_t start, size_t tag) {
    const char *bytes = lexer->source->bytes;
    bool all = bytes[tag] && bytes[tag + 2] == '-',
         indent = bytes[tag] && bytes[tag + 1] != '{' && bytes[tag + 2] != '+';
    size_t end = tag;
    for (size_t before = tag; (all || indent) && end > start; end = before) {
        int32_t character = text_previous(lexer->source, &before);
        if (!is_python_space(character) || (!all && character == '\n')) break;
    }
    if (!all && end && bytes[end - 1] != '\n') end = tag;
    if (end > start) add_token(lexer, TOKEN_DATA, start, end);
}

/* `close` is "}}", "%}" or "#}". */
static bool take_close(struct lexer *lexer, const char *close) {
    size_t start = lexer->at;
    bool strips = take(lexer, "-"), keeps = *close == '}' || (!strips && take(lexer, "+"));
    if (!take(lexer, close)) return lexer->at = start, false;
    if (strips)
        skip_space(lexer);
    else if (!keeps)
        take(lexer, "\n");
    return true;
}

static int32_t read_code(struct lexer *lexer, int base, int min, int max) {
    uint32_t code = 0;
    int count = 0;
    for (; count < max; count++, lexer->at++) {
        int digit = (uint8_t)lexer->source->bytes[lexer->at];
        if (!isxdigit(digit) || (digit = isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10) >= base) break;
        code = code * (uint32_t)base + (uint32_t)digit;
    }
    if (count < min || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
        work_fail(lexer->work, "a string has an escape that is no character");
    return (int32_t)code;
}

/* After the backslash. -1 stands for nothing. */
static int32_t read_escape(struct lexer *lexer) {
    static const char letters[] = "\\'\"abfnrtv";
    char letter = lexer->source->bytes[lexer->at];
    if (letter >= '0' && letter <= '7') return read_code(lexer, 8, 1, 3);
    if (take(lexer, "x")) return read_code(lexer, 16, 2, 2);
    if (take(lexer, "u")) return read_code(lexer, 16, 4, 4);
    if (take(lexer, "U")) return read_code(lexer, 16, 8, 8);
    if (take(lexer, "\n")) return -1;
    const char *found = memchr(letters, letter, sizeof letters - 1);
    lexer->at += found != NULL;
    return found ? "\\'\"\a\b\f\n\r\t\v"[found - letters] : '\\';
}

static void read_string(struct lexer *lexer) {
    struct lexer_token *token = add_token(lexer, TOKEN_STRING, lexer->at, lexer->at + 1);
    struct text_builder *out = builder_create(lexer->work);
    for (int32_t quote = text_next(lexer->source, &lexer->at);;) {
        if (lexer->at == lexer->source->length) work_fail(lexer->work, "a string has no closing quote");
        int32_t character = text_next(lexer->source, &lexer->at);
        if (character == quote) break;
        if (character == '\\') character = read_escape(lexer);
        if (character >= 0) put_character(lexer->work, out, character, true);
    }
    token->value = string_value(text_of(lexer->work, text_bytes(builder_text(lexer->work, out)), true));
}

static size_t past_digits(const char *bytes, size_t at) {
    while (isdigit((uint8_t)bytes[at]) || (bytes[at] == '_' && isdigit((uint8_t)bytes[at + 1]))) at++;
    return at;
}

static void read_number(struct lexer *lexer) {
    const char *bytes = lexer->source->bytes;
    size_t start = lexer->at, end = past_digits(bytes, start), whole_end = end;
    int base = take(lexer, "0x") ? 16 : take(lexer, "0o") ? 8 : take(lexer, "0b") ? 2 : 10;
    if (base != 10) {
        whole_end = end = lexer->at + strspn(bytes + lexer->at, "0123456789abcdefABCDEF_");
    } else if (bytes[start - 1] != '.') {
        if (bytes[end] == '.' && isdigit((uint8_t)bytes[end + 1])) end = past_digits(bytes, end + 1);
        size_t sign = bytes[end] && (bytes[end + 1] == '-' || bytes[end + 1] == '+');
        if ((bytes[end] | 32) == 'e' && isdigit((uint8_t)bytes[end + 1 + sign]))
            end = past_digits(bytes, end + 1 + sign);
    }
    struct lexer_token *token = add_token(lexer, TOKEN_NUMBER, start, end);
    char *digits = work_allocate(lexer->work, end - start + 1, 1), *rest = digits;
    for (; lexer->at < end; lexer->at++)
        if (bytes[lexer->at] != '_') *rest++ = bytes[lexer->at];
    token->value = end > whole_end ? real_value(strtod(digits, &rest)) : integer_value(strtoull(digits, &rest, base));
    if (*rest || !*digits || (end == whole_end && token->value.integer == UINT64_MAX))
        work_fail(lexer->work, "cannot read the number %.*s", QUOTED(token->spelling));
}

static void skip_name(struct lexer *lexer) {
    for (size_t next = lexer->at; next < lexer->source->length; lexer->at = next) {
        int32_t character = text_next(lexer->source, &next);
        utf8proc_category_t category = utf8proc_category(character);
        if (character != '_' && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_NL)) break;
    }
}

/* Returns how it changes the depth of brackets. */
static int read_token(struct lexer *lexer) {
    size_t start = lexer->at;
    char byte = lexer->source->bytes[start];
    if (byte == '"' || byte == '\'') return read_string(lexer), 0;
    if (isdigit((uint8_t)byte)) return read_number(lexer), 0;
    skip_name(lexer);
    if (lexer->at > start) return add_token(lexer, TOKEN_NAME, start, lexer->at), 0;
    bool pair = take(lexer, "//") || take(lexer, "**") || take(lexer, "==") || take(lexer, "!=") || take(lexer, "<=") ||
                take(lexer, ">=");
    int32_t character = pair ? 0 : text_next(lexer->source, &lexer->at);
    const struct lexer_token *token = add_token(lexer, TOKEN_OPERATOR, start, lexer->at);
    if (!pair && (!byte || !strchr("+-*/%~[](){}<>=.:|,", byte)))
        work_fail(lexer->work, "\"%.*s\" (U+%04X) has no meaning in a tag", QUOTED(token->spelling), character);
    return strchr("([{", byte) ? 1 : strchr(")]}", byte) ? -1 : 0;
}

static void read_tag(struct lexer *lexer, size_t tag, bool prints) {
    int line = add_token(lexer, prints ? TOKEN_PRINT_OPEN : TOKEN_TAG_OPEN, tag, tag + 2)->line;
    for (int depth = 0;; depth += read_token(lexer)) {
        skip_space(lexer);
        size_t start = lexer->at;
        if ((depth <= 0 || !prints) && take_close(lexer, prints ? "}}" : "%}")) {
            add_token(lexer, prints ? TOKEN_PRINT_CLOSE : TOKEN_TAG_CLOSE, start, start + 2);
            return;
        }
        if (start < lexer->source->length) continue;
        lexer->work->line = line;
        work_fail(lexer->work, "a tag or a bracket in it is not closed");
    }
}

/* Whether the tag at `tag` holds just this word. If so, the lexer is past it, and otherwise past the tag's opening. */
static bool take_bare_tag(struct lexer *lexer, size_t tag, const char *word) {
    size_t inside = tag + 2 + (lexer->source->bytes[tag + 2] == '-' || lexer->source->bytes[tag + 2] == '+');
    lexer->at = inside;
    skip_space(lexer);
    if (lexer->source->bytes[tag + 1] == '%' && take(lexer, word) && (skip_space(lexer), take_close(lexer, "%}")))
        return true;
    lexer->at = inside;
    return false;
}

/* `what` opened at `tag`. */
static size_t find_close(struct lexer *lexer, const char *close, size_t tag, const char *what) {
    size_t found = text_find(lexer->work, lexer->source, &(struct text){.bytes = close, .length = 2}, lexer->at);
    if (found != SIZE_MAX) return found;
    add_token(lexer, TOKEN_END, tag, tag);
    work_fail(lexer->work, "%s is not closed", what);
}

static void read_raw(struct lexer *lexer, size_t tag) {
    const char *bytes = lexer->source->bytes;
    size_t start = lexer->at - (!strncmp(bytes + lexer->at - 3, "%}\n", 3) && bytes[lexer->at - 4] != '-'), end;
    do end = find_close(lexer, "{%", tag, "raw");
    while (!take_bare_tag(lexer, end, "endraw"));
    add_data(lexer, start, end);
}

static void read_comment(struct lexer *lexer, size_t tag) {
    size_t end = find_close(lexer, "#}", tag, "a comment");
    char before = lexer->source->bytes[end - 1];
    lexer->at = end - (end > lexer->at && (before == '-' || before == '+'));
    take_close(lexer, "#}");
}

/* Every line end becomes "\n", and the last is dropped. */
static const struct text *normalize(struct work *work, struct span source) {
    char *bytes = work_allocate(work, source.length + 1, 1);
    size_t length = 0, valid = utf8_valid_length(source);
    for (size_t i = 0; i < valid; i++) {
        if (source.bytes[i] == '\n' && i && source.bytes[i - 1] == '\r') continue;
        bytes[length] = source.bytes[i] == '\r' ? '\n' : source.bytes[i];
        work->line += bytes[length++] == '\n';
    }
    if (valid < source.length) work_fail(work, "the template is not UTF-8");
    if (length && bytes[length - 1] == '\n') bytes[--length] = '\0';
    return text_of(work, (struct span){bytes, length}, true);
}

const struct lexer_token *lex(struct work *work, struct span source) {
    struct lexer_token *first = NULL;
    work->line = 1;
    struct lexer lexer = {.work = work, .source = normalize(work, source), .last = &first};
    const char *bytes = lexer.source->bytes;
    for (work->line = 1;;) {
        size_t tag = lexer.at;
        while (tag < lexer.source->length && !(bytes[tag] == '{' && bytes[tag + 1] && strchr("{%#", bytes[tag + 1])))
            tag++;
        add_data(&lexer, lexer.at, tag);
        if (tag == lexer.source->length) break;
        if (take_bare_tag(&lexer, tag, "raw"))
            read_raw(&lexer, tag);
        else if (bytes[tag + 1] == '#')
            read_comment(&lexer, tag);
        else
            read_tag(&lexer, tag, bytes[tag + 1] == '{');
    }
    struct lexer_token *end = add_token(&lexer, TOKEN_END, lexer.source->length, lexer.source->length);
    end->next = end;
    return first;
}
