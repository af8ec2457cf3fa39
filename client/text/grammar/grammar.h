/* Structured output (constrained decoding): a grammar over a reply's bytes and control tokens, and the mask of the
 * tokens that may come next. */
#pragma once

#include "client/text/span.h"

struct json_object;
struct kmoe_tokenizer;

/* Building. A call that fails gives a rule that every other call takes, and grammar_finish reports the first failure.
 * A rule may be used any number of times. Texts and schemas are not needed after the call. */

struct grammar;
typedef int32_t grammar_rule;

/* NULL if memory is short. */
struct grammar *grammar_create(void);
void grammar_free(struct grammar *grammar);

/* These bytes, however tokens that are not control tokens spell them. It may be "". */
grammar_rule grammar_literal(struct grammar *grammar, const char *text);
/* This control token. No other rule allows one. */
grammar_rule grammar_token(struct grammar *grammar, int32_t id);
/* Any valid UTF-8, also none, in which `stop` does not occur. `stop` may be NULL. */
grammar_rule grammar_text(struct grammar *grammar, const char *stop);
/* A little white space, or none. */
grammar_rule grammar_space(struct grammar *grammar);

grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count);
grammar_rule grammar_choice(struct grammar *grammar, const grammar_rule *rules, size_t count);
/* A negative `max` is no limit. */
grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, int min, int max);

/* One JSON value under a JSON Schema, with bounded white space inside it and none around it. A keyword that can be
 * neither enforced nor validated is a failure that names it and its place. With `object_only`, it is an object. */
grammar_rule grammar_json(struct grammar *grammar, struct json_object *schema, bool object_only);

/* How some models write a tool's arguments. In each, a string has no escapes, and holds `stop` only as `inner_stop`. */
enum argument_syntax {
    /* For each member `before_name`, its bare name, `after_name`, its value and `after_value`. A string is bare, and
     * any other value is JSON. */
    SYNTAX_TAGS,
    /* Likewise, but a member ends with `after_value`, its name again and `after_name`. Objects are written so at any
     * depth, and a list's items as members named "item". */
    SYNTAX_ELEMENTS,
    /* JSON, but with `quote` around strings, and with bare names in alphabetical order. */
    SYNTAX_QUOTED,
};

struct grammar_tags {
    enum argument_syntax syntax;
    grammar_rule quote;
    grammar_rule before_name, after_name, after_value, inner_stop;
    const char *stop;
    bool typed; /* a value that is no string has this in place of `after_name`: */
    grammar_rule after_json_name;
};

/* The members of an object that is valid under the schema. */
grammar_rule grammar_tagged_members(struct grammar *grammar, struct json_object *schema,
                                    const struct grammar_tags *tags);

/* One character that is none of these, which are ASCII and at most 16. */
grammar_rule grammar_other_character(struct grammar *grammar, const char *excluded);

/* For a part that may fail without failing the whole. */
struct grammar_checkpoint {
    size_t rules, children, bytes;
    bool failed;
};

struct grammar_checkpoint grammar_save(const struct grammar *grammar);
/* If something has failed since, forgets it and all rules made since, and returns true. */
bool grammar_undo_failure(struct grammar *grammar, struct grammar_checkpoint checkpoint);

/* What an array's schema asks of this item, or NULL. */
struct json_object *schema_of_item(struct json_object *schema, size_t index);

/* Whether some keyword is left to schema_validate. */
bool grammar_is_partial(const struct grammar *grammar);
/* The error goes on from the value's name, as in "does not meet ...". */
bool schema_validate(struct json_object *schema, struct json_object *value, struct error *error);

bool grammar_finish(struct grammar *grammar, grammar_rule root, struct error *error);

/* Matching. */

/* A tokenizer's pieces, indexed for masks. Any number of threads may share it. The tokenizer must outlast it. */
struct grammar_vocabulary;

struct grammar_vocabulary *grammar_vocabulary_create(const struct kmoe_tokenizer *tokenizer, struct error *error);
void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary);

/* One reply's way through a finished grammar. One thread at a time may use a grammar and its matchers. */
struct grammar_matcher;

struct grammar_matcher *grammar_matcher_create(struct grammar *grammar, const struct grammar_vocabulary *vocabulary,
                                               struct error *error);
void grammar_matcher_free(struct grammar_matcher *matcher);

/* Sets bit id % 8 of mask[id / 8] for each token after which the reply can still be completed, and clears the rest of
 * the `size` bytes. A token with no text is never allowed. The EOS ids are the caller's to add. */
bool grammar_mask(struct grammar_matcher *matcher, uint8_t *mask, size_t size, struct error *error);

/* Whether the reply so far is complete. */
bool grammar_may_end(const struct grammar_matcher *matcher);

/* After a failure: whether the grammar is its cause, being too ambiguous or wanting text that no token spells. */
bool grammar_is_unenforceable(const struct grammar_matcher *matcher);

/* Fails for a token that the mask did not allow. */
bool grammar_accept(struct grammar_matcher *matcher, int32_t id, struct error *error);

/* Guessing, for speculative decoding: what the grammar forces, with the white space that the reply has used so far. */

struct grammar_guesser;

/* The matcher must outlast it. */
struct grammar_guesser *grammar_guesser_create(struct grammar_matcher *matcher, struct error *error);
void grammar_guesser_free(struct grammar_guesser *guesser);

/* Before grammar_accept, with each token. */
void grammar_guesser_learn(struct grammar_guesser *guesser, int32_t id);

/* Between these two, the matcher stands after the drafts so far, and a failure of it harms nothing. The first is false
 * if there is to be no look ahead. */
bool grammar_look_ahead(struct grammar_guesser *guesser);
void grammar_look_back(struct grammar_guesser *guesser);

struct grammar_guess {
    int32_t id;
    float chance; /* 0 if there is no guess */
};

struct grammar_guess grammar_guess(struct grammar_guesser *guesser);
/* Adds a draft, guessed or not. False if the grammar does not allow it. */
bool grammar_draft(struct grammar_guesser *guesser, int32_t id);
