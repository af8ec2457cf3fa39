/* A drafter of each kind for the fake model. It is right only if its KV cache holds the whole sequence. */
#include "tests/unit/fake_engine.h"

enum { BLOCK_ROWS = 5, MASK_BYTES = (VOCABULARY + 7) / 8 };

/* What a block drafter's outputs follow. */
static struct {
    int32_t tokens[CONTEXT + BLOCK_ROWS];
    int count;
} blocks[MAX_CHUNK];

struct drafter fake_drafter(enum fake_kind kind) {
    static int32_t reversed[POISON];
    for (int i = 0; i < POISON; i++) reversed[i] = POISON - 1 - i;
    struct drafter drafter = {.kind = kind == NO_DRAFTER   ? DRAFTER_NONE
                                      : kind == FAKE_BLOCK ? DRAFTER_BLOCK
                                                           : DRAFTER_AUTOREGRESSIVE,
                              .reads_hidden = kind != FAKE_SMALL_MODEL && kind != FAKE_RECURRENT_MODEL,
                              .has_state = kind == FAKE_RECURRENT_MODEL,
                              .vocabulary = kind == FAKE_EAGLE ? POISON : VOCABULARY,
                              .ids = kind == FAKE_EAGLE ? reversed : NULL};
    if (kind == FAKE_BLOCK) drafter.block_rows = BLOCK_ROWS, drafter.block_drafts = BLOCK_ROWS - 1;
    return drafter;
}

struct drafter model_drafter(const struct model *model) {
    (void)model;
    return fake.drafter;
}

static int32_t *slot_of(int32_t (*cache)[PAGE_TOKENS], const struct batch_sequence *sequence, int position) {
    assert_in_range(position, 0, fake.capacity.context - 1);
    assert_in_range(sequence->pages[position / PAGE_TOKENS], 0, fake.capacity.pages - 1);
    return &cache[sequence->pages[position / PAGE_TOKENS]][position % PAGE_TOKENS];
}

static int32_t *window_slot_of(const struct batch_sequence *sequence, int position) {
    int32_t page = sequence->window_pages[position / PAGE_TOKENS];
    assert_in_range(page, 0, capacity_drafter_window_pages(&fake.capacity) - 1);
    return &fake.draft_windows[page][position % PAGE_TOKENS];
}

static void store_row(const struct batch_sequence *sequence, int position, int32_t token) {
    *slot_of(fake.draft_sources, sequence, position) = token;
    if (fake.capacity.drafter_window) *window_slot_of(sequence, position) = token;
}

/* The rows before `end`, as the last one's successor sees them. Those in the window come from its pages. */
static void read_rows(const struct batch_sequence *sequence, int end, int32_t *tokens) {
    for (int position = 0; position < end; position++) {
        tokens[position] = *slot_of(fake.draft_sources, sequence, position);
        if (end - position < fake.capacity.drafter_window) tokens[position] = *window_slot_of(sequence, position);
    }
}

static int32_t draft_after(const int32_t *tokens, int count) {
    int32_t right = next_token(tokens, count) % POISON;
    return lrand48() % 16 < fake.drafter_misses ? (right + 1) % POISON : right;
}

static void begin_pass(const struct batch_sequence *sequences, int count, int rows_each) {
    int rows = 0;
    for (int i = 0; i < count; i++) rows += sequences[i].count * rows_each;
    assert_in_range(count, 1, fake.capacity.sequences);
    assert_in_range(rows, count, fake.capacity.chunk);
    fake.seconds += fake.drafter_cost * (1 + fake.row_cost * ((double)rows / rows_each - 1));
    fake.drafter_calls++;
    fake.outputs = 0;
    fake.last_asked = -1;
}

/* False if the state that the sequence starts from is another's. */
static bool pass_states(const struct batch_sequence *sequence, const int32_t *seen) {
    bool right = !sequence->position || fake.draft_states[sequence->state] == hash_of(seen, sequence->position);
    assert_int_equal(sequence->saves[sequence->save_count - 1].end, sequence->position + sequence->count);
    for (const struct state_save *save = sequence->saves; save < sequence->saves + sequence->save_count; save++) {
        assert_in_range(save->slot, 0, fake.capacity.states + fake.capacity.sequences - 1);
        assert_in_range(save->end, sequence->position + 1, sequence->position + sequence->count);
        fake.draft_states[save->slot] = hash_of(seen, save->end) + !right;
    }
    return right;
}

bool model_draft(struct model *model, const struct batch_sequence *sequences, int count, bool chained,
                 struct error *error) {
    (void)model;
    if (fake.interrupted) return (error_set(error, "interrupted"), false);
    bool hidden = fake.drafter.reads_hidden;
    int unread = 0;
    if (hidden && chained) fake.rows = fake.outputs;
    begin_pass(sequences, count, 1);
    for (const struct batch_sequence *s = sequences; s < sequences + count; s++) {
        int end = s->position + s->count;
        int32_t seen[CONTEXT + 1];
        if (hidden) assert_in_range(s->source, unread, fake.rows - s->count);
        unread = s->source + s->count;
        for (int i = 0; i < s->count; i++) {
            const struct fake_row *row = &fake.hidden[hidden ? s->source + i : 0];
            if (hidden) assert_int_equal((row->position - s->position - i) % PAGE_TOKENS, 0);
            fake.gaps += hidden && row->position != s->position + i;
            store_row(s, s->position + i, hidden ? row->token : s->tokens[i]);
        }
        read_rows(s, end, seen);
        seen[end] = s->tokens[s->count - 1];
        bool sound = !fake.drafter.has_state || pass_states(s, seen);
        assert_in_range(s->outputs, 0, fake.drafter.kind == DRAFTER_BLOCK ? 0 : 1);
        if (!s->outputs) continue;
        if (hidden) fake.hidden[fake.outputs] = (struct fake_row){seen[end], fake.hidden[unread - 1].position + 1};
        fake.next[fake.outputs++] = sound ? draft_after(seen, end + hidden) : 0;
    }
    return true;
}

bool model_draft_block(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    (void)model, (void)error;
    begin_pass(sequences, count, BLOCK_ROWS);
    for (const struct batch_sequence *s = sequences; s < sequences + count; s++) {
        assert_in_range(s->outputs, 1, fake.drafter.block_drafts);
        for (int i = 0; i < BLOCK_ROWS; i++) store_row(s, s->position + i, POISON);
        for (int i = 0; i < s->outputs; i++, fake.outputs++) {
            blocks[fake.outputs].count = i ? 0 : s->position;
            read_rows(s, blocks[fake.outputs].count, blocks[fake.outputs].tokens);
        }
    }
    return true;
}

float *model_draft_logits(struct model *model, int output, int32_t previous, float *confidence, struct error *error) {
    (void)model, (void)error;
    assert_in_range(output, fake.last_asked + 1, fake.outputs - 1);
    fake.last_asked = output;
    int32_t id = fake.next[output];
    if (fake.drafter.kind == DRAFTER_BLOCK) {
        if (!blocks[output].count) blocks[output] = blocks[output - 1];
        blocks[output].tokens[blocks[output].count++] = previous;
        id = draft_after(blocks[output].tokens, blocks[output].count);
    }
    *confidence = 0;
    memset(fake.logits, 0, sizeof fake.logits);
    fake.logits[fake.drafter.ids ? POISON - 1 - id : id] = 20;
    return fake.logits;
}

void answer_question(struct client *client) {
    struct job *job = client->job;
    int32_t tokens[CONTEXT + MAX_DRAFTS];
    memcpy(tokens, client->tokens, CONTEXT * sizeof *tokens);
    job->guide.count = (int)(lrand48() % (job->guide.max_drafts + 1));
    for (int i = 0; i <= job->guide.count; i++) {
        uint8_t *mask = memset(job->sampling.mask + (int64_t)i * MASK_BYTES, 0, MASK_BYTES);
        int32_t right = next_token(tokens, client->position + i), wrong = (right + 1) % POISON;
        mask[right / 8] |= 1 << right % 8;
        mask[wrong / 8] |= 1 << wrong % 8;
        if (i == job->guide.count) break;
        bool proposed = i < client->proposal.count && lrand48() % 2;
        tokens[client->position + i] = job->guide.drafts[i] = proposed        ? client->proposal.ids[i]
                                                              : lrand48() % 8 ? right
                                                                              : wrong;
    }
}

double model_take_upkeep_seconds(struct model *model) {
    (void)model;
    double seconds = fake.upkeep_seconds;
    fake.upkeep_seconds = 0;
    return seconds;
}
