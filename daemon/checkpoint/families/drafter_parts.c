/* A drafter's taps, and its vocabulary. */
#include "daemon/checkpoint/families/drafter_parts.h"

#include <inttypes.h>
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/stored.h"
#include "kernels/arithmetic.h"

bool drafter_is_named(const struct checkpoint *checkpoint, const char *word) {
    struct metadata_text name = {"", 0};
    metadata_string(metadata_find(&checkpoint->metadata, "general.architecture"), 0, &name);
    const char *classes = json_object_get_string(json_object_object_get(checkpoint->config, "architectures"));
    return strcasestr(classes ? classes : excerpt_of(name.bytes, name.length).text, word);
}

struct settings drafter_top_settings(const struct settings *s, const struct blueprint *b) {
    struct settings top = *s;
    top.config = b->checkpoint->config;
    return top;
}

static int compare_ints(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

/* Whatever the list's order, the engines that these are trained with gather the taps in the order of the layers. */
bool drafter_read_taps(const struct settings *s, struct blueprint *b, const char *key, const char *gguf_key,
                       int shift) {
    struct draft_config *drafting = &b->description->drafting;
    struct setting_integers list = setting_integers(s, key, gguf_key);
    int layers = b->target->layers;
    bool sound = list.count <= MAX_TAPS;
    drafting->tap_count = (int)min64(list.count, MAX_TAPS);
    for (int i = 0; i < drafting->tap_count; i++) {
        int64_t layer = setting_integer_at(list, i);
        sound &= layer >= 0 && layer <= layers - shift;
        drafting->tap_layers[i] = sound ? (int)layer + shift : 0;
    }
    qsort(drafting->tap_layers, drafting->tap_count, sizeof *drafting->tap_layers, compare_ints);
    for (int i = 1; i < drafting->tap_count; i++) sound &= drafting->tap_layers[i] > drafting->tap_layers[i - 1];
    if (!sound)
        setting_refuse_size(s, key, gguf_key,
                            "it must list at most %d different layers from 0 to %d, as the model has %d; use a drafter "
                            "that was trained for this model",
                            MAX_TAPS, layers - shift, layers);
    return list.count > 0;
}

void drafter_read_mask_token(const struct settings *s, struct blueprint *b, const char *key) {
    int64_t tokens = min64(b->target->vocabulary, b->description->vocabulary);
    int token = b->description->drafting.mask_token = setting_count(s, key, "mask_token_id", REQUIRED, 0);
    if (token >= tokens)
        setting_refuse(s, key, "mask_token_id",
                       "there are only %" PRId64 " tokens; use a drafter that was trained for this model", tokens);
}

static const struct tensor *find_global(const struct search *search, const char *name) {
    char full[160];
    snprintf(full, sizeof full, "%s%s", search->model_prefix, name);
    const struct tensor *tensor = checkpoint_find(search->blueprint->checkpoint, full);
    return tensor ? tensor : checkpoint_find(search->blueprint->checkpoint, name);
}

/* The weight goes with the target's layer that is tapped, or with its head. */
static void give_to_target(const struct blueprint *b, struct weight *weight, int layer) {
    if (!weight) return;
    b->description->global.of[weight->role] = NULL;
    weight->layer = layer < b->target->layers ? layer : NO_LAYER;
    if (weight->layer == NO_LAYER) weight->role = weight->role == W_TAP ? W_LAST_TAP : W_LAST_TAP_NORM;
}

static struct weight *add_tap_norm(struct search *search, int tap) {
    const struct blueprint *b = search->blueprint;
    const struct draft_config *drafting = &b->description->drafting;
    struct weight norm = {.role = W_TAP_NORM, .layer = NO_LAYER, .vector = true, .count = 1, .rows = 1};
    norm.cols = b->target->hidden * (drafting->tap_norm == TAP_NORM_JOINT ? drafting->tap_count : 1);
    if (drafting->tap_norm != TAP_NORM_EACH) return drafting->tap_norm ? add_weight(search, norm, true) : NULL;
    char name[32];
    snprintf(name, sizeof name, "fc_norm.%d.weight", tap);
    const struct tensor_form *usual = search->forms[0], forms[] = {{W_TAP_NORM, name, PART_WHOLE, false}, {0}};
    search->forms[0] = forms;
    struct weight *added = add_weight(search, norm, true);
    search->forms[0] = usual;
    return added;
}

void add_taps(struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    int64_t width = b->target->hidden, count = d->drafting.tap_count;
    const struct tensor *fc = find_global(search, "fc.weight");
    if (fc && fc->dimensions == 2 && fc->type != TENSOR_TYPE_OTHER &&
        !checkpoint_find_sibling(b->checkpoint, fc->name, "weight_scale") && fc->shape[1] != count * width) {
        stored_refuse(search, fc,
                      "takes %" PRId64 " values, and %" PRId64
                      " tapped layers of this model, whose hidden size is %" PRId64 ", give %" PRId64
                      "; use a drafter that was trained for this model",
                      fc->shape[1], count, width, count * width);
        return;
    }
    for (int tap = 0; tap < count; tap++) {
        struct weight *part = add_weight(search,
                                         (struct weight){.role = W_TAP,
                                                         .layer = NO_LAYER,
                                                         .count = 1,
                                                         .rows = d->hidden,
                                                         .cols = count * width,
                                                         .window = {tap * width, width}},
                                         true);
        if (!part && search->missing) return;
        if (part && width % format_of(part->type)->block_values)
            part->type = width % format_of(TYPE_Q8_0)->block_values ? TYPE_BF16 : TYPE_Q8_0;
        give_to_target(b, part, d->drafting.tap_layers[tap]);
        give_to_target(b, add_tap_norm(search, tap), d->drafting.tap_layers[tap]);
    }
}

bool vocabulary_sizes_agree(int64_t a, int64_t b) {
    enum { MAX_PADDING = 1024, MAX_PADDED_PART = 4 };
    return llabs(a - b) <= min64(MAX_PADDING, max64(a, b) / MAX_PADDED_PART);
}

static int64_t integer_at(const uint8_t *bytes, int64_t size, int64_t index) {
    int64_t wide;
    int32_t narrow;
    if (size == sizeof wide) memcpy(&wide, bytes + index * size, sizeof wide);
    if (size == sizeof wide) return wide;
    memcpy(&narrow, bytes + index * size, sizeof narrow);
    return narrow;
}

/* GGUF has each row's token, and safetensors its distance from the row's number. */
static void convert_ids(struct search *search, const struct tensor *d2t, const uint8_t *bytes, int64_t tokens,
                        bool *seen) {
    const struct blueprint *b = search->blueprint;
    int64_t count = d2t->shape[0];
    for (int64_t row = 0; row < count; row++) {
        int64_t start = b->checkpoint->kind == CHECKPOINT_GGUF ? 0 : row;
        int64_t value = integer_at(bytes, d2t->bytes / count, row);
        if (value < -start || value >= tokens - start || seen[start + value]) {
            stored_refuse(search, d2t,
                          "gives row %" PRId64
                          " a token that another row has, or that is not among the model's %" PRId64
                          "; use a drafter that was trained for this model, or download it again",
                          row, tokens);
            return;
        }
        seen[b->description->drafting.ids[row] = (int32_t)(start + value)] = true;
    }
}

/* Returns the number of the head's rows. `tokens` is the size of the model's vocabulary. */
static int64_t read_ids(struct search *search, const struct tensor *d2t, int64_t tokens) {
    const struct blueprint *b = search->blueprint;
    struct description *d = b->description;
    bool integers = !strcmp(d2t->type_name, "I64") || !strcmp(d2t->type_name, "I32");
    if (!integers || d2t->dimensions != 1 || d2t->shape[0] < 1 || d2t->shape[0] > MAX_SETTING_COUNT) {
        stored_refuse(search, d2t,
                      "must be a list of I64 or I32, with a token for each row of the head; download it again");
        return tokens;
    }
    struct error error = {"out of memory"};
    uint8_t *bytes = malloc(d2t->bytes);
    bool *seen = calloc(tokens, sizeof *seen);
    d->drafting.ids = calloc(d2t->shape[0], sizeof *d->drafting.ids);
    if (bytes && seen && d->drafting.ids &&
        checkpoint_read(b->checkpoint, d2t->file, d2t->offset, bytes, d2t->bytes, &error))
        convert_ids(search, d2t, bytes, tokens, seen);
    else
        faults_add(search->faults, "%s", error.message);
    free(bytes);
    free(seen);
    return d2t->shape[0];
}

const struct tensor *drafter_take_tensor(const struct search *search, const char *name) {
    const struct tensor *tensor = find_global(search, name);
    if (tensor) search->uses[tensor - search->blueprint->checkpoint->tensors] = TENSOR_USED;
    return tensor;
}

static void check_borrowed(const struct search *search, enum role role, const char *what) {
    const struct blueprint *b = search->blueprint;
    if (!has_weight(search, NO_LAYER, role) && b->description->hidden != b->target->hidden)
        faults_add(search->faults,
                   "%s has no %s of its own, and its hidden size of %" PRId64 " is not the model's %" PRId64
                   "; use a drafter that was trained for this model",
                   b->checkpoint->path, what, b->description->hidden, b->target->hidden);
}

void add_draft_vocabulary(struct search *search) {
    const struct blueprint *b = search->blueprint;
    struct description *d = b->description;
    if (!vocabulary_sizes_agree(d->vocabulary, b->target->vocabulary)) {
        faults_add(search->faults,
                   "%s is for another model: its vocabulary size is %" PRId64 ", and this model's is %" PRId64
                   "; use a drafter that was trained for this model",
                   b->checkpoint->path, d->vocabulary, b->target->vocabulary);
        return;
    }
    check_borrowed(search, W_EMBEDDING, "embedding");
    check_borrowed(search, W_HEAD, "head");
    struct weight matrix = {
        .role = W_EMBEDDING, .layer = NO_LAYER, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    add_weight(search, matrix, false);
    drafter_take_tensor(search, "t2d"); /* says the same as d2t */
    const struct tensor *d2t = drafter_take_tensor(search, "d2t");
    if (d2t) d->vocabulary = read_ids(search, d2t, b->target->vocabulary);
    matrix.role = W_HEAD;
    matrix.rows = d->vocabulary;
    if (!add_weight(search, matrix, d2t != NULL) && !d2t) d->vocabulary = b->target->vocabulary;
}

void add_short_mtp_head(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    char name[32];
    snprintf(name, sizeof name, "blk.%d.nextn.d2t", layer);
    const struct tensor *d2t = drafter_take_tensor(search, name);
    if (d2t) add_matrix(search, layer, W_MTP_HEAD, read_ids(search, d2t, d->vocabulary), d->hidden);
}
