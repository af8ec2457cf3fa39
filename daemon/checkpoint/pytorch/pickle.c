/* The opcodes that a state dict needs, of protocols 2 to 5. Each takes a byte or more and pushes at most one value, so
 * the pickle's size bounds every array here. */
#include "daemon/checkpoint/pytorch/pickle.h"

#include <stdlib.h>
#include <string.h>

/* By their names in Python's pickle. */
// clang-format off
enum pickle_opcode {
    OP_MARK = '(', OP_EMPTY_TUPLE = ')', OP_STOP = '.', OP_BINFLOAT = 'G', OP_BININT = 'J', OP_BININT1 = 'K',
    OP_BININT2 = 'M', OP_NONE = 'N', OP_BINPERSID = 'Q', OP_REDUCE = 'R', OP_BINUNICODE = 'X', OP_EMPTY_LIST = ']',
    OP_APPEND = 'a', OP_BUILD = 'b', OP_GLOBAL = 'c', OP_APPENDS = 'e', OP_BINGET = 'h', OP_LONG_BINGET = 'j',
    OP_BINPUT = 'q', OP_LONG_BINPUT = 'r', OP_SETITEM = 's', OP_TUPLE = 't', OP_SETITEMS = 'u', OP_EMPTY_DICT = '}',
    OP_PROTO = 0x80, OP_TUPLE1 = 0x85, OP_TUPLE2 = 0x86, OP_TUPLE3 = 0x87, OP_NEWTRUE = 0x88, OP_NEWFALSE = 0x89,
    OP_LONG1 = 0x8a, OP_SHORT_BINUNICODE = 0x8c, OP_STACK_GLOBAL = 0x93, OP_MEMOIZE = 0x94, OP_FRAME = 0x95,
};
// clang-format on

struct unpickler {
    struct pickle *pickle;
    const uint8_t *bytes;
    int size, at;
    int value_count, item_count, memo_count, depth;
    const struct pickle_value **stack, **memo; /* a mark is NULL */
    bool failed;
};

static struct metadata_text take_bytes(struct unpickler *u, uint64_t count) {
    u->failed |= count > (uint64_t)(u->size - u->at);
    struct metadata_text text = {(const char *)u->bytes + u->at, u->failed ? 0 : (int64_t)count};
    u->at += (int)text.length;
    return text;
}

static uint64_t take_number(struct unpickler *u, uint64_t size) {
    uint64_t number = 0;
    u->failed |= size > sizeof number;
    struct metadata_text text = take_bytes(u, size);
    memcpy(&number, text.bytes, text.length);
    return number;
}

static int64_t take_signed(struct unpickler *u, uint64_t size) {
    uint64_t number = take_number(u, size);
    if (size && size < sizeof number && number >> (8 * size - 1)) number |= UINT64_MAX << 8 * size;
    return (int64_t)number;
}

static struct metadata_text take_line(struct unpickler *u) {
    const uint8_t *end = memchr(u->bytes + u->at, '\n', u->size - u->at);
    struct metadata_text line = take_bytes(u, end ? end - u->bytes - u->at : u->size);
    take_bytes(u, 1);
    return line;
}

static void push(struct unpickler *u, struct pickle_value value) {
    struct pickle_value *kept = &u->pickle->values[u->value_count++];
    *kept = value;
    u->stack[u->depth++] = kept;
}

static void push_integer(struct unpickler *u, int64_t integer) {
    push(u, (struct pickle_value){.kind = PICKLE_INTEGER, .integer = integer});
}

/* Whether so many values lie above the last mark. */
static bool has_values(struct unpickler *u, int count) {
    u->failed |= count > u->depth;
    for (int i = 1; !u->failed && i <= count; i++) u->failed = !u->stack[u->depth - i];
    return !u->failed;
}

/* Takes the last mark out of the stack, and returns the number of values above it. */
static int drop_mark(struct unpickler *u) {
    int count = 0;
    while (count < u->depth && u->stack[u->depth - 1 - count]) count++;
    if ((u->failed |= count == u->depth)) return 0;
    u->depth--;
    for (int i = u->depth - count; i < u->depth; i++) u->stack[i] = u->stack[i + 1];
    return count;
}

static void discard(struct unpickler *u, int count) {
    if (has_values(u, count + 1)) u->depth -= count;
}

static void combine(struct unpickler *u, enum pickle_kind kind, int count) {
    if (!has_values(u, count)) return;
    const struct pickle_value **items = u->pickle->items + u->item_count;
    u->depth -= count;
    u->item_count += count;
    for (int i = 0; i < count; i++) items[i] = u->stack[u->depth + i];
    push(u, (struct pickle_value){.kind = kind, .count = count, .items = items});
}

static void set_members(struct unpickler *u, int count) {
    struct pickle *pickle = u->pickle;
    if (!has_values(u, count + 1) || (u->failed |= count % 2)) return;
    u->depth -= count;
    for (const struct pickle_value **pair = u->stack + u->depth; count; pair += 2, count -= 2)
        pickle->members[pickle->member_count++] = (struct pickle_member){u->stack[u->depth - 1], pair[0], pair[1]};
}

static void memoise(struct unpickler *u, uint64_t index) {
    u->failed |= index >= (uint64_t)u->size;
    if (has_values(u, 1)) u->memo[index] = u->stack[u->depth - 1], u->memo_count++;
}

static void recall(struct unpickler *u, uint64_t index) {
    u->failed |= index >= (uint64_t)u->size || !u->memo[index];
    if (!u->failed) u->stack[u->depth++] = u->memo[index];
}

static void push_global(struct unpickler *u, bool from_stack) {
    struct metadata_text name = {0};
    if (!from_stack) take_line(u), name = take_line(u);
    if (from_stack && has_values(u, 2)) name = u->stack[u->depth - 1]->text, u->depth -= 2;
    push(u, (struct pickle_value){.kind = PICKLE_GLOBAL, .text = name});
}

static void run_opcode(struct unpickler *u, enum pickle_opcode opcode) {
    switch (opcode) {
    case OP_PROTO:
    case OP_FRAME:
        return (void)take_bytes(u, opcode == OP_FRAME ? 8 : 1);
    case OP_MARK:
        return (void)(u->stack[u->depth++] = NULL);
    case OP_BINFLOAT:
    case OP_NONE:
    case OP_EMPTY_LIST:
    case OP_EMPTY_DICT:
        take_bytes(u, opcode == OP_BINFLOAT ? 8 : 0);
        return push(u, (struct pickle_value){.kind = PICKLE_OTHER});
    case OP_NEWTRUE:
    case OP_NEWFALSE:
        return push_integer(u, opcode == OP_NEWTRUE);
    case OP_BININT1:
    case OP_BININT2:
        return push_integer(u, (int64_t)take_number(u, opcode == OP_BININT1 ? 1 : 2));
    case OP_BININT:
    case OP_LONG1:
        return push_integer(u, take_signed(u, opcode == OP_BININT ? 4 : take_number(u, 1)));
    case OP_BINUNICODE:
    case OP_SHORT_BINUNICODE:
        return push(u, (struct pickle_value){.kind = PICKLE_TEXT,
                                             .text = take_bytes(u, take_number(u, opcode == OP_BINUNICODE ? 4 : 1))});
    case OP_GLOBAL:
    case OP_STACK_GLOBAL:
        return push_global(u, opcode == OP_STACK_GLOBAL);
    case OP_EMPTY_TUPLE:
    case OP_TUPLE:
        return combine(u, PICKLE_TUPLE, opcode == OP_TUPLE ? drop_mark(u) : 0);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return combine(u, PICKLE_TUPLE, (int)opcode - OP_TUPLE1 + 1);
    case OP_REDUCE:
        return combine(u, PICKLE_CALL, 2);
    case OP_BINPERSID:
        return combine(u, PICKLE_PERSISTENT, 1);
    case OP_SETITEM:
    case OP_SETITEMS:
        return set_members(u, opcode == OP_SETITEM ? 2 : drop_mark(u));
    case OP_BUILD:
    case OP_APPEND:
    case OP_APPENDS:
        return discard(u, opcode == OP_APPENDS ? drop_mark(u) : 1);
    case OP_BINPUT:
    case OP_LONG_BINPUT:
        return memoise(u, take_number(u, opcode == OP_BINPUT ? 1 : 4));
    case OP_MEMOIZE:
        return memoise(u, u->memo_count);
    case OP_BINGET:
    case OP_LONG_BINGET:
        return recall(u, take_number(u, opcode == OP_BINGET ? 1 : 4));
    case OP_STOP:
        if (has_values(u, 1)) u->pickle->root = u->stack[u->depth - 1];
        return;
    }
    u->failed = true;
}

bool pickle_parse(struct pickle *pickle, const uint8_t *bytes, int size, struct error *error) {
    size_t room = (size_t)size + 1, pointer = sizeof(const struct pickle_value *);
    *pickle = (struct pickle){.members = calloc(room, sizeof *pickle->members),
                              .values = calloc(room, sizeof *pickle->values),
                              .items = calloc(room, pointer)};
    struct unpickler u = {
        .pickle = pickle, .bytes = bytes, .size = size, .stack = calloc(room, pointer), .memo = calloc(room, pointer)};
    bool ok = (pickle->members && pickle->values && pickle->items && u.stack && u.memo) || fail_memory(error);
    while (ok && !pickle->root) {
        int start = u.at;
        run_opcode(&u, (enum pickle_opcode)take_number(&u, 1));
        if (u.failed) ok = fail(error, "its pickle is no plain state dict, from byte %d on", start);
    }
    free(u.stack);
    free(u.memo);
    return ok;
}

void pickle_free(struct pickle *pickle) {
    free(pickle->members);
    free(pickle->values);
    free(pickle->items);
}

const struct pickle_value *pickle_item(const struct pickle_value *value, enum pickle_kind kind, int index) {
    return value && value->kind == kind && index < value->count ? value->items[index] : NULL;
}

bool pickle_is(const struct pickle_value *value, enum pickle_kind kind, const char *text) {
    return value && value->kind == kind && value->text.length == (int64_t)strlen(text) &&
           !memcmp(value->text.bytes, text, value->text.length);
}
