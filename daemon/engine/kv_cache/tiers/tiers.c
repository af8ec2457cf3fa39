/* The catalogue of the pool's records, and which tiers each goes to. */
#include "daemon/engine/kv_cache/tiers/tiers.h"

#include <stdlib.h>

int64_t tiers_catalogue_bytes(const int places[RECORD_KINDS]) {
    int64_t cells = 0;
    for (int kind = 0; kind < RECORD_KINDS; kind++) cells += 2L * places[kind];
    return cells * (int64_t)sizeof(struct catalogue_cell);
}

struct tiers *tiers_create(const struct tiers_setup *setup, struct error *error) {
    struct tiers *tiers = malloc(sizeof *tiers);
    if (!tiers) return error_set(error, "out of memory"), NULL;
    *tiers = (struct tiers){.setup = *setup};
    struct catalogue_cell *cells = setup->catalogue;
    if (!cells) cells = tiers->own_catalogue = calloc(tiers_catalogue_bytes(setup->mover.pool.places), 1);
    for (int kind = 0; cells && kind < RECORD_KINDS; cells += 2L * setup->mover.pool.places[kind++])
        tiers->cells[kind] = cells;
    if (!cells)
        error_set(error, "out of memory");
    else if ((tiers->mover = mover_create(&setup->mover, error)))
        return tiers;
    tiers_destroy(tiers);
    return NULL;
}

void tiers_destroy(struct tiers *tiers) {
    if (!tiers) return;
    mover_destroy(tiers->mover);
    free(tiers->own_catalogue);
    free(tiers->notes);
    free(tiers);
}

static struct catalogue_cell *cell_of(const struct tiers *tiers, const struct kv_record *record) {
    return &tiers->cells[record->kind][2L * record->place + record->is_tail];
}

static struct kv_record record_at(const struct tiers *tiers, enum record_kind kind, int32_t place, bool is_tail) {
    const struct catalogue_cell *cell = &tiers->cells[kind][2L * place + is_tail];
    return (struct kv_record){kind, place, cell->identity, cell->drafter_end, is_tail};
}

static int by_use(const void *a, const void *b, void *tiers) {
    uint64_t first = cell_of(tiers, a)->stamp, second = cell_of(tiers, b)->stamp;
    return (first > second) - (first < second);
}

struct kv_record *tiers_take_catalogue(struct tiers *tiers, size_t *count) {
    const int *places = tiers->setup.mover.pool.places;
    struct kv_record *records = calloc(tiers_catalogue_bytes(places) / sizeof(struct catalogue_cell), sizeof *records);
    if (!records) return NULL;
    *count = 0;
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++)
        for (int32_t i = 0; i < 2 * places[kind]; i++) {
            struct catalogue_cell *cell = &tiers->cells[kind][i];
            if (cell->note) cell->note = 0;
            if (cell->stamp) records[(*count)++] = record_at(tiers, kind, i / 2, i % 2);
        }
    qsort_r(records, *count, sizeof *records, by_use, tiers);
    for (size_t i = 0; i < *count; i++) cell_of(tiers, &records[i])->stamp = 0;
    return records;
}

/* For lack of memory, the record is not kept. */
void tiers_keep(struct tiers *tiers, struct kv_record record, const int32_t *drafter_end) {
    if (tiers->note_count == tiers->note_room) {
        struct record_note *more = reallocarray(tiers->notes, 2 * tiers->note_room + 1, sizeof *more);
        if (!more) return;
        tiers->notes = more;
        tiers->note_room = 2 * tiers->note_room + 1;
    }
    tiers->notes[tiers->note_count++] = (struct record_note){record, drafter_end};
    cell_of(tiers, &record)->note = tiers->notes_taken + tiers->note_count;
}

static void save(const struct tiers *tiers, const struct kv_record *record, int targets) {
    if (!tiers->discards) mover_save(tiers->mover, record, targets);
}

void tiers_write_notes(struct tiers *tiers) {
    for (struct record_note *note = tiers->notes; tiers->note_count; note++, tiers->note_count--) {
        struct kv_record *record = &note->record;
        struct catalogue_cell *cell = cell_of(tiers, record);
        if (cell->note != ++tiers->notes_taken) continue; /* a later one has it too */
        cell->stamp = 0;
        cell->identity = record->identity;
        cell->drafter_end = record->drafter_end = *note->drafter_end;
        cell->stamp = ++tiers->clock;
        save(tiers, record, SAVE_TO_DISK | (tiers->setup.pool_is_in_ram ? DROP_FROM_RAM : SAVE_TO_RAM));
    }
}

void tiers_populate_ahead(struct tiers *tiers, int32_t page) {
    enum { PAGES_AHEAD = 4 };
    if (tiers) mover_populate(tiers->mover, page + 1 + PAGES_AHEAD);
}

bool tiers_evict(struct tiers *tiers, enum record_kind kind, int32_t place) {
    if (!tiers) return false;
    struct catalogue_cell *cells = &tiers->cells[kind][2L * place];
    if (cells[0].note > tiers->notes_taken || cells[1].note > tiers->notes_taken) tiers_write_notes(tiers);
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        if (!cells[is_tail].stamp) continue;
        cells[is_tail].stamp = 0;
        struct kv_record record = record_at(tiers, kind, place, is_tail);
        if (tiers->setup.pool_is_in_ram) save(tiers, &record, SAVE_TO_RAM);
    }
    return mover_vacate(tiers->mover, kind, place, tiers->evictions);
}
