/* Compiles and renders a template, within limits. */
#include "client/text/jinja/runtime.h"
#include "client/text/json/read.h"

/* A rendering's limits grow with its variables, since templates go through the messages once for each message. */
enum { MAX_SOURCE = 1 << 20, MAX_SOURCE_DEPTH = 100, MAX_DEPTH = 1500 };
enum { MIN_STEPS = 2000000, STEPS_PER_VALUE = 10000, MAX_STEPS = 250000000, STEPS_PER_BYTE = 8 };
enum { MIN_TEXT = 16 << 20, TEXT_PER_BYTE = 8, MIN_MEMORY = 256 << 20, MEMORY_PER_BYTE = 64 };

struct jinja_template {
    struct work_block *blocks;
    const struct syntax_node *body;
};

/* `work` is the caller's, so that it keeps its contents through a jump. */
static struct jinja_template *compile(struct work *work, struct span source) {
    if (setjmp(work->escape)) return NULL;
    if (source.length > MAX_SOURCE) work_fail(work, "the template is larger than 1 MiB");
    const struct syntax_node *body = parse_template(work, lex(work, source));
    return NEW(work, struct jinja_template, .body = body);
}

struct jinja_template *jinja_compile(struct span source, struct error *error) {
    struct work work = {.max_memory = MIN_MEMORY,
                        .max_steps = MAX_STEPS,
                        .max_text = MIN_TEXT,
                        .max_depth = MAX_SOURCE_DEPTH,
                        .error = error};
    struct jinja_template *template = compile(&work, source);
    if (template)
        template->blocks = work.blocks;
    else
        work_free(work.blocks);
    return template;
}

void jinja_free(struct jinja_template *template) {
    if (template) work_free(template->blocks);
}

struct value_size {
    size_t values, bytes;
};

static void measure(struct value value, struct value_size *extent) {
    extent->values++;
    extent->bytes += value.kind == VALUE_STRING ? value.text->length + 4 : 8;
    if (value.kind != VALUE_LIST && value.kind != VALUE_DICT) return;
    for (size_t i = 0; i < value.list->count; i++) measure(value.list->items[i], extent);
}

static void set_limits(struct work *work, struct value variables) {
    struct value_size extent = {0};
    measure(variables, &extent);
    size_t steps = MIN_STEPS + STEPS_PER_VALUE * extent.values;
    work->steps = 0;
    work->max_steps = (steps < MAX_STEPS ? steps : MAX_STEPS) + STEPS_PER_BYTE * extent.bytes;
    work->max_text = MIN_TEXT + TEXT_PER_BYTE * extent.bytes;
    work->max_memory = work->memory + MIN_MEMORY + MEMORY_PER_BYTE * extent.bytes;
}

static void render(struct work *work, const struct jinja_template *template, struct json_object *json,
                   struct jinja_output *output) {
    struct value variables = value_from_json(work, json);
    if (variables.kind != VALUE_DICT) work_fail(work, "a template's variables must be an object");
    set_limits(work, variables);
    struct text_builder *out = builder_create(work);
    execute(work, NEW(work, struct scope, .names = *variables.list), template->body, out);
    if (!memory_take(2 * out->length)) work_fail(work, "out of memory");
    *output = (struct jinja_output){calloc(out->length + 1, 1), calloc(out->length + 1, 1), out->length};
    if (!output->text || !output->trusted) jinja_output_free(output), work_fail(work, "out of memory");
    if (!out->length) return;
    memcpy(output->text, out->bytes, out->length);
    memcpy(output->trusted, out->trust, out->length);
}

static enum jinja_result try_render(struct work *work, const struct jinja_template *template,
                                    struct json_object *variables, struct jinja_output *output) {
    switch (setjmp(work->escape)) {
    case JINJA_OK:
        render(work, template, variables, output);
        return JINJA_OK;
    case JINJA_RAISED:
        return JINJA_RAISED;
    default:
        return JINJA_FAILED;
    }
}

static enum jinja_result run(const struct jinja_template *template, struct json_object *variables, bool lenient,
                             struct jinja_output *output, struct error *error) {
    struct work work = {.max_memory = SIZE_MAX / 4, .max_steps = SIZE_MAX, .max_depth = MAX_DEPTH, .error = error};
    work.max_text = SIZE_MAX / 4;
    work.lenient = lenient;
    enum jinja_result result = try_render(&work, template, variables, output);
    work_free(work.blocks);
    return result;
}

enum jinja_result jinja_render(const struct jinja_template *template, struct json_object *variables,
                               struct jinja_output *output, struct error *error) {
    return run(template, variables, false, output, error);
}

enum jinja_result jinja_render_leniently(const struct jinja_template *template, struct json_object *variables,
                                         struct jinja_output *output, struct error *error) {
    return run(template, variables, true, output, error);
}

void jinja_output_free(struct jinja_output *output) {
    free(output->text);
    free(output->trusted);
    *output = (struct jinja_output){0};
}
