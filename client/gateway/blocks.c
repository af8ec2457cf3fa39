/* Gathers a reply's events into blocks of reasoning, text and tool calls. */
#include "client/gateway/generation.h"

static void run_out_of_memory(struct generation *generation) {
    if (!generation->exchange->fault.status) (void)refuse_memory(&generation->exchange->fault);
}

static bool start_block(struct generation *generation, enum block_kind kind, const struct chat_event *event,
                        const struct block_hooks *hooks) {
    size_t index = generation->blocks.count;
    if (index) hooks->stop(generation, index - 1);
    if (index && kind != BLOCK_CALL) generation_keep(generation, ITEM_BYTES);
    if (!array_append(&generation->blocks, &(struct reply_block){.kind = kind}, 1, sizeof(struct reply_block),
                      &(struct error){""})) {
        run_out_of_memory(generation);
        return false;
    }
    if (kind == BLOCK_CALL) {
        block_at(generation, index)->call_id = json_string(event->call_id);
        block_at(generation, index)->name = json_string(event->call_name);
    }
    hooks->start(generation, index);
    return true;
}

static void grow_block(struct generation *generation, size_t index, struct span text, const struct block_hooks *hooks) {
    struct error error;
    if (array_append(&block_at(generation, index)->text, text.bytes, text.length, 1, &error))
        hooks->grow(generation, index, text);
    else
        run_out_of_memory(generation);
}

void blocks_take(struct generation *generation, const struct chat_event *event, const struct block_hooks *hooks) {
    size_t count = generation->blocks.count;
    if (event->kind == CHAT_TOOL_CALL) {
        start_block(generation, BLOCK_CALL, event, hooks);
    } else if (event->kind == CHAT_ARGUMENTS) {
        while (count && block_at(generation, count - 1)->kind != BLOCK_CALL) count--;
        if (count) grow_block(generation, count - 1, event->text, hooks);
    } else if (event->kind == CHAT_REASONING || event->kind == CHAT_CONTENT) {
        enum block_kind kind = event->kind == CHAT_REASONING ? BLOCK_REASONING : BLOCK_TEXT;
        if ((count && block_at(generation, count - 1)->kind == kind) || start_block(generation, kind, event, hooks))
            grow_block(generation, generation->blocks.count - 1, event->text, hooks);
    }
}

void blocks_end(struct generation *generation, const struct block_hooks *hooks) {
    if (generation->blocks.count || start_block(generation, BLOCK_TEXT, NULL, hooks))
        hooks->stop(generation, generation->blocks.count - 1);
}

void blocks_free(struct generation *generation) {
    for (size_t i = 0; i < generation->blocks.count; i++) {
        struct reply_block *block = block_at(generation, i);
        array_free(&block->text);
        json_object_put(block->call_id);
        json_object_put(block->name);
        json_object_put(block->logprobs);
    }
    array_free(&generation->blocks);
}
