/* The settings and weights that all block drafters have, under each publisher's names. */
#include "daemon/checkpoint/families/block_drafter.h"

#include <inttypes.h>
#include <json-c/json.h>

#include "kernels/arithmetic.h"

static struct settings nested_in(struct settings outer) {
    outer.config = setting_json(&outer, "dflash_config");
    outer.defaults = NULL;
    return outer;
}

struct settings block_settings_with(const struct settings *s, const struct blueprint *b, const char *key) {
    struct settings top = drafter_top_settings(s, b), found = *s;
    const struct settings places[] = {top, *s, nested_in(top), nested_in(*s)}; /* a later one wins */
    for (size_t i = 0; !s->metadata && i < sizeof places / sizeof *places; i++) {
        if (setting_given(&places[i], key, NULL)) found = places[i];
        setting_dismiss(&places[i], key, NULL);
    }
    return found;
}

/* DeepSeek's and MiniMax's keys have a prefix. Returns the one that counts, and sets `place` to where it is. */
static const char *either_key(const struct settings *s, const struct blueprint *b, const char *prefixed,
                              const char *plain, struct settings *place) {
    struct settings other = block_settings_with(s, b, plain);
    *place = block_settings_with(s, b, prefixed);
    if (setting_given(place, prefixed, NULL)) return prefixed;
    *place = other;
    return plain;
}

bool drafter_is_speculators(const struct blueprint *b) {
    return json_object_object_get(b->checkpoint->config, "transformer_layer_config") ||
           json_object_object_get(b->checkpoint->config, "aux_hidden_state_layer_ids");
}

static const struct tensor *find_matrix(const struct checkpoint *checkpoint, const char *patterns) {
    for (const struct tensor *t = checkpoint->tensors; t < checkpoint->tensors + checkpoint->tensor_count; t++)
        if (t->dimensions == 2 && name_matches(t->name, patterns)) return t;
    return NULL;
}

int64_t markov_rank(const struct checkpoint *checkpoint) {
    const struct tensor *embedding = find_matrix(checkpoint, "*markov_w1.weight *markov_head.embed.weight");
    return embedding ? embedding->shape[1] : 0;
}

/* DFlash's first drafters list no layers. Each of theirs reads the output of one, spread evenly. */
static bool assume_taps(const struct settings *s, struct blueprint *b) {
    struct draft_config *drafting = &b->description->drafting;
    int count = b->description->layers, span = b->target->layers - 4;
    if (!setting_given(s, "num_target_layers", NULL) || count > MAX_TAPS || count > span + 1) return false;
    drafting->tap_count = count;
    for (int i = 0; i < count; i++)
        drafting->tap_layers[i] =
            1 + (count == 1 ? b->target->layers / 2 : (int)rint(1 + (double)i * span / (count - 1)));
    return true;
}

/* The speculators format names layers by their inputs, as GGUF does. */
static void read_taps(const struct settings *s, struct blueprint *b, int shift) {
    const char *inputs_key = "aux_hidden_state_layer_ids";
    struct settings place, of_inputs = block_settings_with(s, b, inputs_key);
    const char *key = either_key(s, b, "dspark_target_layer_ids", "target_layer_ids", &place);
    if (!drafter_read_taps(&of_inputs, b, inputs_key, "target_layers", 0) &&
        !drafter_read_taps(&place, b, key, NULL, shift) && !assume_taps(s, b))
        setting_refuse_size(&place, key, "target_layers", "it must list the model's layers that the drafter reads");

    place = block_settings_with(s, b, "num_target_layers");
    if (!setting_accept(&place, "num_target_layers", NULL, b->target->layers) && !s->faults->count)
        setting_refuse_size(&place, "num_target_layers", NULL,
                            "this model has %d; use a drafter that was trained for it", b->target->layers);
}

static void read_mask_token(const struct settings *s, struct blueprint *b) {
    struct settings place;
    const char *key = either_key(s, b, "dspark_noise_token_id", "mask_token_id", &place);
    place.architecture = "tokenizer.ggml";
    drafter_read_mask_token(&place, b, key);
}

/* DSpark's trainers make the anchor's row give a draft, also where they leave out the Markov head. */
static bool usually_drafts_from_anchor(const struct blueprint *b) {
    bool dspark = markov_rank(b->checkpoint) || drafter_is_named(b->checkpoint, "dspark");
    return dspark && !drafter_is_speculators(b);
}

/* A longer block is cut, which these drafters are known to bear: its later drafts could not be verified. */
void configure_blocks(const struct settings *s, struct blueprint *b, int shift) {
    struct draft_config *drafting = &b->description->drafting;
    drafting->method = DRAFT_BLOCK;
    if (markov_rank(b->checkpoint)) b->description->family = "dspark";
    if (s->metadata && !checkpoint_find(b->checkpoint, "token_embd.weight") && !setting_given(s, NULL, "vocab_size"))
        b->description->vocabulary = b->target->vocabulary;
    struct settings place = block_settings_with(s, b, "sample_from_anchor");
    drafting->block.from_anchor =
        setting_flag(&place, "sample_from_anchor", "sample_from_anchor", usually_drafts_from_anchor(b));
    const char *key = either_key(s, b, "dspark_block_size", "block_size", &place);
    drafting->block.rows = (int)min64(setting_count(&place, key, "block_size", 16, 2), MAX_BLOCK_ROWS);
    read_taps(s, b, shift);
    read_mask_token(s, b);
    key = either_key(s, b, "dspark_markov_head_type", "markov_head_type", &place);
    setting_choice(&place, key, NULL, (const char *const[]){"vanilla", NULL});

    /* The tensors tell these, or they are for training. */
    static const char *const idle[] = {
        "markov_rank", "enable_confidence_head", "confidence_head_with_markov", "draft_vocab_size",  "num_anchors",
        "max_anchors", "confidence_head_alpha",  "target_text_model_type",      "target_hidden_size"};
    for (size_t i = 0; i < sizeof idle / sizeof *idle; i++) block_settings_with(s, b, idle[i]);
    setting_dismiss(s, NULL, "has_confidence_head");
}

void add_context_weights(struct search *search) {
    add_taps(search);
    add_vector(search, NO_LAYER, W_CONTEXT_NORM, search->blueprint->description->hidden, true);
}

bool check_head_rank(struct search *search, int64_t rank) {
    const struct blueprint *b = search->blueprint;
    if (2 * rank <= b->description->hidden && rank % 8 == 0) return true;
    faults_add(search->faults,
               "%s has a head of rank %" PRId64
               ", and kmoe runs multiples of 8 up to half the hidden size; use another drafter",
               b->checkpoint->path, rank);
    return false;
}

/* It reads the hidden state, and may read the Markov head's embedding of the token before. */
static void add_confidence_head(struct search *search, int64_t rank) {
    const struct blueprint *b = search->blueprint;
    const struct tensor *head = find_matrix(b->checkpoint, "*conf*proj.weight");
    if (!has_weight(search, NO_LAYER, W_CONFIDENCE)) return;
    int64_t hidden = b->description->hidden;
    add_matrix(search, NO_LAYER, W_CONFIDENCE, 1, head && head->shape[1] == hidden ? hidden : hidden + rank);
    add_vector(search, NO_LAYER, W_CONFIDENCE_BIAS, 1, false);
}

void add_markov_heads(struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    int64_t rank = markov_rank(b->checkpoint);
    if (!rank || !check_head_rank(search, rank)) return;
    const struct weight *own = d->global.of[W_EMBEDDING];
    add_matrix(search, NO_LAYER, W_MARKOV_EMBEDDING, own ? own->rows : b->target->vocabulary, rank);
    add_matrix(search, NO_LAYER, W_MARKOV_HEAD, d->vocabulary, rank);
    add_confidence_head(search, rank);
}
