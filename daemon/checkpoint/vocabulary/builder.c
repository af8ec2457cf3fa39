/* A Tokenizer message under construction. */
#include "daemon/checkpoint/vocabulary/builder.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct builder_block {
    struct builder_block *next;
    max_align_t bytes[];
};

void builder_init(struct vocabulary_builder *builder, struct error *error) {
    *builder = (struct vocabulary_builder){.message = KMOE__TOKENIZER__INIT, .error = error};
    builder->message.unknown_id = -1;
    builder->message.normalizers = builder->normalizers;
    builder->message.pre_tokenizers = builder->pre_tokenizers;
    builder->message.chat_templates = builder->templates;
}

void builder_free(struct vocabulary_builder *builder) {
    if (builder->index) lh_table_free(builder->index);
    for (struct builder_block *block = builder->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

void *builder_allocate(struct vocabulary_builder *builder, size_t count, size_t size) {
    struct builder_block *block = calloc(1, sizeof *block + count * size);
    if (!block) {
        error_set(builder->error, "out of memory");
        return NULL;
    }
    block->next = builder->blocks;
    builder->blocks = block;
    return block->bytes;
}

char *builder_keep(struct vocabulary_builder *builder, struct metadata_text text) {
    char *copy = builder_allocate(builder, (size_t)text.length + 1, 1);
    if (copy && text.length) memcpy(copy, text.bytes, (size_t)text.length);
    return copy;
}

static unsigned long spelling_hash(const void *key) {
    const struct metadata_text *text = key;
    return XXH3_64bits(text->bytes, (size_t)text->length);
}

static int spelling_equal(const void *first, const void *second) {
    const struct metadata_text *a = first, *b = second;
    return a->length == b->length && !memcmp(a->bytes, b->bytes, (size_t)a->length);
}

bool builder_reserve(struct vocabulary_builder *builder, int64_t token_count, int64_t merge_count) {
    if (token_count < 1 || token_count > MAX_TOKENS)
        return fail(builder->error, "the tokenizer has %lld ids, and kmoe takes 1 to %d", (long long)token_count,
                    MAX_TOKENS);
    builder->tokens = builder_allocate(builder, (size_t)token_count, sizeof *builder->tokens);
    builder->message.merges = builder_allocate(builder, (size_t)merge_count, 3 * sizeof *builder->message.merges);
    builder->index = lh_table_new(2 * (int)token_count, NULL, spelling_hash, spelling_equal);
    if (!builder->tokens || !builder->message.merges || !builder->index) return fail_memory(builder->error);
    builder->token_count = (int)token_count;
    for (int id = 0; id < token_count; id++)
        builder->tokens[id] = (struct builder_token){TEXT_OF(""), KMOE__TOKEN_KIND__TOKEN_KIND_UNUSED, NULL};
    return true;
}

int builder_find(const struct vocabulary_builder *builder, struct metadata_text spelling) {
    void *token;
    if (!lh_table_lookup_ex(builder->index, &spelling, &token)) return -1;
    return (int)((struct builder_token *)token - builder->tokens);
}

bool builder_set_token(struct vocabulary_builder *builder, int id, struct metadata_text spelling,
                       Kmoe__TokenKind kind) {
    struct builder_token *token = &builder->tokens[id];
    if (builder_find(builder, token->spelling) == id) lh_table_delete(builder->index, &token->spelling);
    *token = (struct builder_token){spelling, spelling.length ? kind : KMOE__TOKEN_KIND__TOKEN_KIND_UNUSED, NULL};
    if (token->kind == KMOE__TOKEN_KIND__TOKEN_KIND_UNUSED || builder_find(builder, spelling) >= 0) return true;
    return !lh_table_insert(builder->index, &token->spelling, token) || fail_memory(builder->error);
}

Kmoe__AddedToken *builder_mark_added(struct vocabulary_builder *builder, int id) {
    struct builder_token *token = &builder->tokens[id];
    token->added = builder_allocate(builder, 1, sizeof *token->added);
    if (!token->added) return NULL;
    kmoe__added_token__init(token->added);
    token->added->id = (uint32_t)id;
    token->added->content = (ProtobufCBinaryData){(size_t)token->spelling.length, (uint8_t *)token->spelling.bytes};
    return token->added;
}

int spelled_byte(struct metadata_text spelling) {
    const unsigned char *text = (const unsigned char *)spelling.bytes;
    if (spelling.length != 6 || memcmp(text, "<0x", 3) != 0 || !isxdigit(text[3]) || !isxdigit(text[4]) ||
        text[5] != '>')
        return -1;
    return (int)strtol((const char[]){(char)text[3], (char)text[4], 0}, NULL, 16);
}

bool merge_split(struct metadata_text merge, struct metadata_text *left, struct metadata_text *right) {
    const char *space = merge.length > 2 ? memchr(merge.bytes + 1, ' ', (size_t)merge.length - 2) : NULL;
    if (!space) return false;
    *left = (struct metadata_text){merge.bytes, space - merge.bytes};
    *right = (struct metadata_text){space + 1, merge.length - left->length - 1};
    return true;
}

bool builder_add_merge(struct vocabulary_builder *builder, struct metadata_text left, struct metadata_text right,
                       bool strict) {
    char *joined = malloc((size_t)(left.length + right.length) + 1);
    if (!joined) return fail_memory(builder->error);
    memcpy(mempcpy(joined, left.bytes, (size_t)left.length), right.bytes, (size_t)right.length);
    int ids[3] = {builder_find(builder, left), builder_find(builder, right),
                  builder_find(builder, (struct metadata_text){joined, left.length + right.length})};
    free(joined);
    if (ids[0] < 0 || ids[1] < 0 || ids[2] < 0)
        return !strict ||
               fail(builder->error, "the merge of \"%.*s\" and \"%.*s\" needs a token that the vocabulary lacks",
                    TEXT_SHOWN(left), TEXT_SHOWN(right));
    for (int i = 0; i < 3; i++) builder->message.merges[builder->message.n_merges++] = (uint32_t)ids[i];
    return true;
}

bool builder_set_scores(struct vocabulary_builder *builder, const struct metadata_value *scores) {
    builder->message.scores = builder_allocate(builder, (size_t)builder->token_count, sizeof(float));
    if (!builder->message.scores) return false;
    builder->message.n_scores = (size_t)builder->token_count;
    for (int id = 0; id < builder->token_count; id++) {
        double score = -id;
        if (scores && (!metadata_number(scores, id, &score) || isnan(score)))
            return fail(builder->error, "tokenizer.ggml.scores has no score for token %d", id);
        builder->message.scores[id] = (float)score;
    }
    return true;
}

Kmoe__TextStep *builder_add_step(struct vocabulary_builder *builder, enum text_stage stage, Kmoe__TextStepKind kind,
                                 const char *pattern, const char *text) {
    size_t *count = stage == STAGE_NORMALIZER ? &builder->message.n_normalizers : &builder->message.n_pre_tokenizers;
    if (*count == MAX_TEXT_STEPS) {
        error_set(builder->error, "the tokenizer has more than %d steps of one kind", MAX_TEXT_STEPS);
        return NULL;
    }
    Kmoe__TextStep *step = builder_allocate(builder, 1, sizeof *step);
    if (!step) return NULL;
    kmoe__text_step__init(step);
    step->kind = kind;
    if (pattern) step->pattern = (char *)pattern;
    if (text) step->text = (char *)text;
    (stage == STAGE_NORMALIZER ? builder->normalizers : builder->pre_tokenizers)[(*count)++] = step;
    return step;
}

bool builder_set_end(struct vocabulary_builder *builder, bool suffix, int id) {
    if (id < 0)
        return fail(builder->error, "the tokenizer is told to add %s token, but has none", suffix ? "an EOS" : "a BOS");
    uint32_t *ids = builder_allocate(builder, 1, sizeof *ids);
    if (!ids) return false;
    *ids = (uint32_t)id;
    *(suffix ? &builder->message.suffix_ids : &builder->message.prefix_ids) = ids;
    *(suffix ? &builder->message.n_suffix_ids : &builder->message.n_prefix_ids) = 1;
    return true;
}

bool builder_add_eos(struct vocabulary_builder *builder, int64_t id) {
    /* Files write -1 for "none", and GGUF writes it unsigned. */
    if (id < 0 || id > INT32_MAX) return true;
    for (int i = 0; i < builder->eos_count; i++)
        if (builder->eos_ids[i] == id) return true;
    if (builder->eos_count == MAX_EOS_IDS) return fail(builder->error, "there are more than %d EOS ids", MAX_EOS_IDS);
    builder->eos_ids[builder->eos_count++] = (int32_t)id;
    return true;
}

bool builder_add_template(struct vocabulary_builder *builder, struct metadata_text name, struct metadata_text source) {
    if (memchr(source.bytes, 0, (size_t)source.length))
        return fail(builder->error, "the chat template \"%.*s\" holds a NUL byte; save it as UTF-8 text",
                    TEXT_SHOWN(name));
    Kmoe__ChatTemplate *template = builder_allocate(builder, 1, sizeof *template);
    if (!template) return false;
    kmoe__chat_template__init(template);
    template->name = builder_keep(builder, name);
    template->source = builder_keep(builder, source);
    if (!template->name || !template->source) return false;
    /* Jinja reads every kind of line end as a newline. */
    char *out = template->source;
    for (const char *in = out; *in; in++)
        if (in[0] != '\r' || in[1] != '\n') *out++ = *in == '\r' ? '\n' : *in;
    *out = '\0';

    size_t place = 0;
    while (place < builder->message.n_chat_templates && strcmp(builder->templates[place]->name, template->name) != 0)
        place++;
    if (place == MAX_CHAT_TEMPLATES)
        return fail(builder->error, "there are more than %d chat templates", MAX_CHAT_TEMPLATES);
    builder->templates[place] = template;
    if (place == builder->message.n_chat_templates) builder->message.n_chat_templates++;
    return true;
}

/* Byte-level vocabularies spell a printable Latin-1 byte as itself, and the other 68 as U+0100 onwards. */
static int byte_of_letter(unsigned letter) {
    if ((letter > ' ' && letter < 0x7f) || (letter > 0xa0 && letter < 0x100 && letter != 0xad)) return (int)letter;
    if (letter < 0x100 || letter > 0x143) return -1;
    int place = (int)letter - 0x100;
    return place <= ' ' ? place : place == 0x43 ? 0xad : place - 0x21 + 0x7f;
}

struct metadata_text builder_spell_bytes(struct vocabulary_builder *builder, const uint8_t *bytes, int64_t length) {
    char *spelling = builder_allocate(builder, 2, (size_t)length), *out = spelling;
    for (int64_t i = 0; spelling && i < length; i++) {
        unsigned letter = bytes[i];
        if (byte_of_letter(letter) < 0)
            letter = letter <= ' ' ? 0x100 + letter : letter == 0xad ? 0x143 : letter - 0x7f + 0x121;
        if (letter >= 0x80) *out++ = (char)(0xc0 | letter >> 6);
        *out++ = (char)(letter >= 0x80 ? 0x80 | (letter & 0x3f) : letter);
    }
    return (struct metadata_text){spelling, out - spelling};
}

/* Returns the piece's length, or -1 if the spelling has a letter that stands for no byte. */
static int64_t unspell_bytes(struct metadata_text spelling, uint8_t *piece) {
    const uint8_t *text = (const uint8_t *)spelling.bytes;
    int64_t length = 0;
    for (int64_t at = 0; at < spelling.length; at++) {
        unsigned letter = text[at];
        if (letter >= 0x80) {
            if (letter >> 5 != 6 || ++at == spelling.length) return -1;
            letter = (letter & 0x1f) << 6 | (text[at] & 0x3f);
        }
        int byte = byte_of_letter(letter);
        if (byte < 0) return -1;
        piece[length++] = (uint8_t)byte;
    }
    return length;
}

/* A piece is never longer than its spelling. */
static uint32_t write_piece(struct builder_token *token, bool byte_level, uint8_t *piece) {
    if (token->kind == KMOE__TOKEN_KIND__TOKEN_KIND_UNUSED) return 0;
    if (token->kind == KMOE__TOKEN_KIND__TOKEN_KIND_BYTE) {
        *piece = (uint8_t)spelled_byte(token->spelling);
        return 1;
    }
    if (token->kind == KMOE__TOKEN_KIND__TOKEN_KIND_NORMAL && byte_level) {
        int64_t length = unspell_bytes(token->spelling, piece);
        if (length >= 0) return (uint32_t)length;
        token->kind = KMOE__TOKEN_KIND__TOKEN_KIND_LITERAL;
    }
    memcpy(piece, token->spelling.bytes, (size_t)token->spelling.length);
    return (uint32_t)token->spelling.length;
}

static bool write_tokens(struct vocabulary_builder *builder) {
    Kmoe__Tokenizer *message = &builder->message;
    size_t count = (size_t)builder->token_count, bytes = 0;
    for (size_t id = 0; id < count; id++) bytes += (size_t)builder->tokens[id].spelling.length;
    message->pieces.data = builder_allocate(builder, bytes, 1);
    message->piece_lengths = builder_allocate(builder, count, sizeof *message->piece_lengths);
    message->kinds.data = builder_allocate(builder, count, 1);
    message->added_tokens = builder_allocate(builder, count, sizeof(Kmoe__AddedToken *));
    if (!message->pieces.data || !message->piece_lengths || !message->kinds.data || !message->added_tokens)
        return false;
    message->n_piece_lengths = message->kinds.len = count;
    for (size_t id = 0; id < count; id++) {
        struct builder_token *token = &builder->tokens[id];
        message->piece_lengths[id] =
            write_piece(token, message->byte_level, message->pieces.data + message->pieces.len);
        message->pieces.len += message->piece_lengths[id];
        message->kinds.data[id] = (uint8_t)token->kind;
        if (token->added && token->added->content.len) message->added_tokens[message->n_added_tokens++] = token->added;
    }
    return true;
}

/* Text must never merge into a control token. */
static void drop_control_merges(Kmoe__Tokenizer *message) {
    size_t kept = 0;
    for (size_t i = 0; i < message->n_merges; i += 3) {
        if (message->kinds.data[message->merges[i + 2]] == KMOE__TOKEN_KIND__TOKEN_KIND_CONTROL) continue;
        memmove(message->merges + kept, message->merges + i, 3 * sizeof *message->merges);
        kept += 3;
    }
    message->n_merges = kept;
}

uint8_t *builder_pack(struct vocabulary_builder *builder, size_t *size) {
    if (!write_tokens(builder)) return NULL;
    drop_control_merges(&builder->message);
    *size = kmoe__tokenizer__get_packed_size(&builder->message);
    uint8_t *bytes = malloc(*size);
    if (bytes)
        kmoe__tokenizer__pack(&builder->message, bytes);
    else
        error_set(builder->error, "out of memory");
    return bytes;
}
