/* Builds the chat form's messages from the blocks and items of the other APIs. */
#pragma once

#include "client/gateway/field.h"
#include "client/gateway/order.h"

enum message_role { ROLE_NONE, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

/* Goes before the reasoning in a signature or in encrypted_content, which some clients send back without the text. */
#define REASONING_PREFIX "kmoe:"

/* What follows on in one role joins one message, as templates want the roles to alternate. The JSON is owned. */
struct transcript {
    struct order *order;
    struct fault *fault;
    struct json_object *messages; /* the order's */
    bool in_last;                 /* the caller's last message or item is being read */

    /* The message under way. */
    enum message_role role;
    struct array content, reasoning; /* bytes */
    struct json_object *parts;       /* those before `content`, once it has media */
    struct json_object *calls, *call_id;
    bool failed; /* a tool's result */

    /* catalog.c's, by the names that the model sees. */
    struct json_object *functions, *withdrawn;
    size_t comparisons; /* of references with tools */
};

bool transcript_open(struct transcript *transcript, struct order *order, struct fault *fault);
/* Ends the last message. Call it after a failure too. */
void transcript_close(struct transcript *transcript);

/* Reads the member "role" of a message that is about to be added. */
bool transcript_role(struct transcript *transcript, const struct json_field *message, enum message_role *role);

/* `from` is where the caller has it. */
bool transcript_text(struct transcript *transcript, enum message_role role, struct span text,
                     const struct json_field *from);
bool transcript_print(struct transcript *transcript, enum message_role role, const struct json_field *from,
                      const char *format, ...) __attribute__((format(printf, 4, 5)));
/* Takes over `details`, the member of a part whose type is one of OpenAI's, such as "image_url". */
void transcript_media(struct transcript *transcript, enum message_role role, const char *type,
                      struct json_object *details, const struct json_field *from);
/* What the chat form has no place for is shown as JSON. */
bool transcript_json(struct transcript *transcript, enum message_role role, const struct json_field *from);
/* Likewise for a block or a part of an unknown type, but one that the user has just written is refused. */
bool transcript_unknown(struct transcript *transcript, enum message_role role, const struct json_field *from);

bool transcript_reasoning(struct transcript *transcript, struct span text, const struct json_field *from);
/* Shares `id`, `name` and `arguments`. */
void transcript_call(struct transcript *transcript, struct json_object *id, struct json_object *name,
                     struct json_object *arguments, const struct json_field *from);
/* Starts a tool's result, whose content follows with ROLE_TOOL. */
void transcript_result(struct transcript *transcript, struct json_object *id, bool failed,
                       const struct json_field *from);

/* Whether nothing but system text has come. */
bool transcript_at_start(const struct transcript *transcript);
/* Drops all but the first system text. */
void transcript_restart(struct transcript *transcript);
/* After the last message: keeps the reasoning of the last `turns` turns, or with INT_MAX of all. */
void transcript_keep_reasoning(struct transcript *transcript, int turns);

/* Sets one of chat_template_kwargs, unless the caller has. */
void transcript_template_flag(struct transcript *transcript, const char *name, bool value);

/* A copy of `value` without its ids and what a model cannot read: encrypted members and encoded files. */
struct json_object *readable_copy(struct json_object *value);

/* What follows REASONING_PREFIX, or "". */
struct span reasoning_unwrap(struct json_object *opaque);
struct json_object *reasoning_wrap(struct span reasoning);
