/* Runs a tokenizer's normalizers or pre-tokenizers. Each step hands its parts straight to the next. */
#include "client/text/steps.h"

#include <utf8proc.h>

#include "client/text/pattern.h"

#define KIND(name) KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_##name
#define BEHAVIOR(name) KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_##name

enum { MAX_STEPS = 64, MIN_ALLOWANCE = 1 << 16, ALLOWANCE_A_BYTE = 64 };

/* A place in the list of steps. */
struct step_cursor {
    const struct steps *steps;
    size_t index;
    part_handler *handle;
    struct steps_work *work;
};

bool steps_compile(struct steps *steps, Kmoe__TextStep **list, size_t count, struct error *error) {
    if (count > MAX_STEPS) return fail(error, "it has more than %d steps of one kind", MAX_STEPS);
    steps->patterns = calloc(count + 1, sizeof(struct pattern *));
    if (!steps->patterns) return fail_memory(error);
    steps->list = list;
    steps->count = count;
    for (size_t i = 0; i < count; i++) {
        const Kmoe__TextStep *step = list[i];
        if (step->kind < KIND(NFC) || step->kind > KIND(SPLIT) || (unsigned)step->behavior > BEHAVIOR(CONTIGUOUS))
            return fail(error, "it has a step that this client does not know; install the daemon's release of kmoe");
        if (step->kind != KIND(REPLACE) && step->kind != KIND(SPLIT)) continue;
        steps->patterns[i] = pattern_compile(step->pattern, error);
        if (!steps->patterns[i]) return false;
    }
    return true;
}

void steps_free(struct steps *steps) {
    for (size_t i = 0; i < steps->count; i++) pattern_free(steps->patterns[i]);
    free(steps->patterns);
}

struct steps_work steps_work_for(size_t text_length, void *context, struct error *error) {
    return (struct steps_work){context, MIN_ALLOWANCE + ALLOWANCE_A_BYTE * text_length, error, NULL};
}

void steps_work_free(struct steps_work *work) {
    pattern_scratch_free(work->scratch);
}

static bool write_text(struct array *out, struct span text, struct steps_work *work) {
    if (text.length > work->allowance || out->count + text.length > INT32_MAX)
        return fail(work->error, "the model's tokenizer makes the text too long as it normalizes it");
    work->allowance -= text.length;
    return array_append(out, text.bytes, text.length, 1, work->error);
}

static bool normalize(Kmoe__TextStepKind form, struct span text, struct array *out, struct steps_work *work) {
    utf8proc_option_t options = UTF8PROC_STABLE |
                                (form == KIND(NFC) || form == KIND(NFKC) ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                (form == KIND(NFKC) || form == KIND(NFKD) ? UTF8PROC_COMPAT : 0);
    /* utf8proc_map holds the decomposed text as 32-bit characters: at most 3 for 2 bytes, or in NFKD 18 for 3. */
    size_t held = text.length * (options & UTF8PROC_COMPAT ? 24 : 6);
    if (!memory_take(held)) return fail_memory(work->error);
    utf8proc_uint8_t *result = NULL;
    utf8proc_ssize_t length =
        utf8proc_map((const uint8_t *)text.bytes, (utf8proc_ssize_t)text.length, &result, options);
    bool ok = length < 0 ? fail(work->error, "cannot normalize the text: %s", utf8proc_errmsg(length))
                         : write_text(out, (struct span){(const char *)result, (size_t)length}, work);
    free(result);
    memory_give(held);
    return ok;
}

static bool replace(struct pattern *pattern, struct span replacement, struct span text, struct array *out,
                    struct steps_work *work) {
    struct regex_match match = {0};
    for (size_t done = 0; pattern_next(pattern, &work->scratch, text, &match, work->error); done = match.end) {
        if (!match.found) return write_text(out, span_slice(text, done, text.length), work);
        if (!write_text(out, span_slice(text, done, match.start), work) || !write_text(out, replacement, work)) break;
    }
    return false;
}

static bool rewrite(struct step_cursor stage, struct span text, bool first, struct array *out) {
    const Kmoe__TextStep *step = stage.steps->list[stage.index];
    struct span given = span_of(step->text);
    if (step->kind <= KIND(NFKD)) return normalize(step->kind, text, out, stage.work);
    if (step->kind == KIND(REPLACE)) return replace(stage.steps->patterns[stage.index], given, text, out, stage.work);
    bool present = text.length >= given.length && !memcmp(text.bytes, given.bytes, given.length);
    bool wanted = step->kind == KIND(PREPEND) || (!present && (first || step->kind == KIND(ENSURE_PREFIX)));
    return (!wanted || write_text(out, given, stage.work)) && write_text(out, text, stage.work);
}

static bool run_stage(struct step_cursor stage, struct span text, bool first);

/* A split sees its text as a row of stretches, matched or not, and gathers them into parts. */
struct splitter {
    struct step_cursor next;
    Kmoe__SplitBehavior behavior;
    struct span text;
    bool first;
    size_t start, end; /* the part being gathered */
    bool last_matched;
};

static bool finish_part(struct splitter *splitter) {
    struct span part = span_slice(splitter->text, splitter->start, splitter->end);
    bool first = splitter->first && !splitter->start;
    splitter->start = splitter->end;
    return (splitter->behavior == BEHAVIOR(REMOVED) && splitter->last_matched) ||
           run_stage(splitter->next, part, first);
}

static bool add_stretch(struct splitter *splitter, size_t end, bool matched) {
    bool changed = matched != splitter->last_matched;
    bool joins = (splitter->behavior == BEHAVIOR(MERGED_WITH_PREVIOUS) && changed && matched) ||
                 (splitter->behavior == BEHAVIOR(MERGED_WITH_NEXT) && changed && !matched) ||
                 (splitter->behavior == BEHAVIOR(CONTIGUOUS) && !changed);
    if (!joins && !finish_part(splitter)) return false;
    splitter->end = end;
    splitter->last_matched = matched;
    return true;
}

static bool split(struct step_cursor stage, struct span text, bool first) {
    const Kmoe__TextStep *step = stage.steps->list[stage.index];
    struct splitter splitter = {.next = stage, .behavior = step->behavior, .text = text, .first = first};
    splitter.next.index++;
    struct regex_match match = {0};
    while (pattern_next(stage.steps->patterns[stage.index], &stage.work->scratch, text, &match, stage.work->error)) {
        size_t gap_end = match.found ? match.start : text.length;
        if (gap_end > splitter.end && !add_stretch(&splitter, gap_end, step->invert)) break;
        if (!match.found) return finish_part(&splitter);
        if (!add_stretch(&splitter, match.end, !step->invert)) break;
    }
    return false;
}

static bool run_stage(struct step_cursor stage, struct span text, bool first) {
    if (!text.length) return true;
    if (stage.index == stage.steps->count) return stage.handle(stage.work->context, text, first);
    if (stage.steps->list[stage.index]->kind == KIND(SPLIT)) return split(stage, text, first);
    struct array out = {0};
    bool ok = rewrite(stage, text, first, &out);
    stage.index++;
    ok = ok && run_stage(stage, (struct span){out.items, out.count}, first);
    array_free(&out);
    return ok;
}

bool steps_run(const struct steps *steps, struct span text, bool first, part_handler *handle, struct steps_work *work) {
    return run_stage((struct step_cursor){steps, 0, handle, work}, text, first);
}
