/* A step's way to the card, and the graphs of decode steps.
 *
 * The step is packed in pinned memory, at places that depend on its numbers of tokens and sequences alone, and a pass's
 * first kernel fetches it. So a graph serves every step of its size. */
#include <string.h>

#include "daemon/backend/cuda/card.h"

struct packing {
    char *pinned;
    const char *on_card;
    int64_t used;
};

static const void *pack(struct packing *packing, const void *words, int64_t count, int64_t room) {
    const void *on_card = packing->on_card + packing->used;
    memcpy(packing->pinned + packing->used, words, 4 * count);
    packing->used += 4 * room;
    return on_card;
}

/* Returns its bytes. */
static int64_t pack_step(struct card *card, const struct step *step, bool for_graph) {
    struct packing p = {card->pinned_step, card->scratch.step, 0};
    int64_t tokens = step->tokens, turns = tokens * description_turn_floats(card->d);
    int64_t pages =
        for_graph ? step->sequences * ceil_div(card->plan->capacity.context, PAGE_TOKENS) : step->page_count;
    card->step = step;
    card->on_card.ticket = pack(&p, &step->ticket, 2, 2);
    card->on_card.token = pack(&p, step->token, tokens, tokens);
    card->on_card.position = pack(&p, step->position, tokens, tokens);
    card->on_card.first_page = pack(&p, step->first_page, tokens, tokens);
    card->on_card.output_row = pack(&p, step->output_row, step->outputs, tokens);
    card->on_card.turns = pack(&p, step->turns, turns, turns);
    if (description_has_state(card->d)) {
        card->on_card.state_from = pack(&p, step->state_from, tokens, tokens);
        card->on_card.state_to = pack(&p, step->state_to, tokens, tokens);
    }
    card->on_card.pages = pack(&p, step->pages, step->page_count, pages);
    if (card->d->window) card->on_card.window_pages = pack(&p, step->window_pages, step->page_count, pages);
    return p.used;
}

void cuda_begin(struct backend *backend, const struct step *step) {
    struct card *card = card_of(backend);
    gpu_import(&card->queue, card->pinned_step, card->scratch.step, pack_step(card, step, card->recording) / 4, false);
}

void cuda_start_recording(struct backend *backend) {
    struct card *card = card_of(backend);
    card->recording =
        gpu_note(&card->queue, cudaSuccess) &&
        gpu_note(&card->queue, cudaStreamBeginCapture(card->queue.stream, cudaStreamCaptureModeThreadLocal));
}

void cuda_end_recording(struct backend *backend) {
    struct card *card = card_of(backend);
    if (!card->recording) return;
    card->recording = false;
    cudaGraph_t graph = NULL;
    if (gpu_note(&card->queue, cudaStreamEndCapture(card->queue.stream, &graph)))
        gpu_note(&card->queue, cudaGraphInstantiate(&card->graph[step_graph(card->step)], graph, 0));
    if (graph) cudaGraphDestroy(graph);
}

void cuda_replay(struct backend *backend, const struct step *step) {
    struct card *card = card_of(backend);
    pack_step(card, step, true);
    if (card->queue.error == cudaSuccess)
        gpu_note(&card->queue, cudaGraphLaunch(card->graph[step_graph(step)], card->queue.stream));
}
