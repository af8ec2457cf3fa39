/* Recurrent states and sliding windows stay where conversations branch, in far less room than all would take. */
#include "tests/unit/fake_clock.h"

enum { SYSTEM = 700, QUESTION = 300, REPLY = 40, RESULT = 130, STEPS = 12 };

/* For a window, states and both; with n-gram drafts, which take state slots; and with repeatable requests. */
enum { WINDOW = 1, STATES = 2, DRAFTS = 4, SEEDED = 8, VARIANTS = 16 };
static int variant;

static int system_tokens, lasting_tokens; /* what requests say of themselves */

static void start_variant(const int32_t *eos_id, int long_pass) {
    system_tokens = lasting_tokens = 0;
    srand48(variant);
    start_with((struct capacity){.context = LONG_CONTEXT,
                                 .pages = LONG_PAGES,
                                 .chunk = 128,
                                 .sequences = 4,
                                 .long_pass = long_pass,
                                 .window = variant & WINDOW ? 70 : 0,
                                 .states = variant & STATES ? 8 : 0},
               (struct engine_setup){.prefix_caching = true,
                                     .ngram = variant & DRAFTS,
                                     .draft_tokens = variant & DRAFTS ? MAX_EXACT_DRAFTS : 0,
                                     .eos_ids = eos_id,
                                     .eos_count = eos_id != NULL});
    fake.period = 5;
}

/* The cached tokens of a request that has `shared` tokens of the conversation, and so many more. It becomes that. */
static int go_on(struct client *talk, int shared, int more) {
    struct client earlier = *talk;
    struct job *job = submit_after(talk, JOB_GENERATE, shared + more, shared + more + REPLY, &earlier, shared);
    job->sampling.seeded = variant & SEEDED;
    job->system_tokens = system_tokens;
    job->lasting_tokens = lasting_tokens;
    run_out(talk, ENDING_LENGTH);
    return talk->usage.cached_tokens;
}

/* Each step computes its result, and at most the page that the reply ended in and the one before. */
static void loop_over_tools(struct client *talk, int steps, int result) {
    while (steps--) {
        int known = talk->position;
        assert_in_range(go_on(talk, known, result), known - 2 * PAGE_TOKENS, known);
    }
}

/* The template drops the loop's reasoning, so each question parts from the cached tokens at the one before. */
static void the_next_question_after_a_tool_loop_resumes_at_the_last(void **state) {
    for (variant = 0; variant < VARIANTS; variant++, finish(state)) {
        start_variant(NULL, 0);
        struct client talk = {0};
        go_on(&talk, 0, SYSTEM + QUESTION);
        for (int question = 0; question < 2; question++) {
            int turn = talk.prompt - 2;
            loop_over_tools(&talk, STEPS, RESULT);
            assert_in_range(go_on(&talk, turn, 2 * QUESTION), turn - 2 * PAGE_TOKENS, turn);
        }
    }
}

/* The system prompt ends in a token that no random one is. */
static void a_new_conversation_finds_the_system_prompt(void **state) {
    static const int32_t eos_id = VOCABULARY;
    for (variant = 0; variant < VARIANTS; variant++, finish(state)) {
        start_variant(&eos_id, 0);
        struct client talk = {0};
        talk.tokens[SYSTEM] = eos_id;
        go_on(&talk, SYSTEM + 1, QUESTION);
        loop_over_tools(&talk, STEPS, RESULT);
        assert_int_equal(go_on(&talk, SYSTEM + 2, QUESTION), SYSTEM / PAGE_TOKENS * PAGE_TOKENS);
    }
}

/* No guess finds these: the question has all of the previous prompt, or the first request comes in the middle of the
 * tool loop, and no EOS ends the system prompt. */
static void a_request_says_where_its_conversation_branches(void **state) {
    for (int all = 0; all < 4 * VARIANTS; all++, finish(state)) {
        bool cold = all / VARIANTS & 1;
        variant = all % VARIANTS;
        start_variant(NULL, all / VARIANTS & 2 ? 2048 : 0);
        struct client talk = {0};
        system_tokens = SYSTEM;
        lasting_tokens = SYSTEM + QUESTION;
        if (!cold) go_on(&talk, 0, lasting_tokens + 2);
        int turn = lasting_tokens += REPLY + QUESTION;
        go_on(&talk, talk.position, turn - talk.position + (cold ? 5 * RESULT : 2));
        loop_over_tools(&talk, STEPS, RESULT);
        lasting_tokens += QUESTION;
        assert_int_equal(go_on(&talk, turn, QUESTION + 2), turn / PAGE_TOKENS * PAGE_TOKENS);
        lasting_tokens = SYSTEM + QUESTION;
        assert_int_equal(go_on(&talk, SYSTEM, QUESTION + 2), SYSTEM / PAGE_TOKENS * PAGE_TOKENS);
    }
}

static void a_costly_checkpoint_outlasts_cheap_ones_but_not_for_ever(void **state) {
    variant = STATES;
    for (int others = 12; others <= 48; others += 36, finish(state)) {
        start_variant(NULL, 0);
        struct client lengthy = {0}, brief = {0};
        go_on(&lengthy, 0, 2000);
        for (int i = 0; i < others; i++) go_on(&brief, 0, 70);
        assert_int_equal(go_on(&lengthy, 2000, 10) > 1900, others == 12);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_next_question_after_a_tool_loop_resumes_at_the_last),
        cmocka_unit_test(a_new_conversation_finds_the_system_prompt),
        cmocka_unit_test(a_request_says_where_its_conversation_branches),
        cmocka_unit_test(a_costly_checkpoint_outlasts_cheap_ones_but_not_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
