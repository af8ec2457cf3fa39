/* RoPE's frequencies for each kind of scaling. Each step has the precision that it has in transformers, since one unit
 * in the last place of a frequency is a hundredth of a radian at position 100,000. */
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"

static const char *const config_types[] = {"default", "linear", "yarn", "llama3", "dynamic", NULL};
static const char *const gguf_types[] = {"none", "linear", "yarn", NULL};

struct scaling {
    const struct settings *model; /* the whole configuration */
    struct settings own;          /* rope_scaling or rope_parameters; in GGUF, the same as `model` */
    double base;
    double context;
    double beta_fast;            /* unless it says */
    bool truncates, unamplified; /* unless it says */
};

/* Radians a position, inverted. */
static float period(double base, int pair, int dims) {
    double rounded_base = (float)base, exponent = (float)(2 * pair) / (float)dims;
    return (float)pow(rounded_base, exponent);
}

static double original_context(const struct scaling *scaling) {
    const char *key = "original_max_position_embeddings";
    bool outer = setting_given(scaling->model, key, NULL) && !json_object_object_get(scaling->own.overrides, key);
    return setting_positive(outer ? scaling->model : &scaling->own, key, "rope.scaling.original_context_length",
                            scaling->context);
}

static double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

/* GGUF has a tenth of mscale_all_dim, and no mscale: in the models that it is written for, they are equal. */
static double mscale_all_dim(const struct settings *s) {
    return setting_number(s, "mscale_all_dim", "rope.scaling.yarn_log_multiplier", 0) * (s->metadata ? 10 : 1);
}

/* The pair that makes so many full rotations within the original context. */
static double pair_of_turns(const struct scaling *scaling, int dims, double original, double turns) {
    return dims * log(original / (turns * 2 * M_PI)) / (2 * log(scaling->base));
}

/* transformers' attention_factor replaces the usual amplitude, and vLLM's attn_factor multiplies it. llama.cpp's
 * converter writes either as yarn_attn_factor. Where models are published with the first, it restates the usual one,
 * and where with the second, it cancels it. */
static double yarn_amplitude(const struct settings *s, double scale, double usual) {
    setting_dismiss(s, NULL, "rope.scaling.yarn_attn_factor"); /* --rope-scaling may replace it */
    if (setting_given(s, "attention_factor", NULL)) return setting_positive(s, "attention_factor", NULL, REQUIRED);
    double factor = setting_positive(s, "attn_factor", "rope.scaling.yarn_attn_factor", 1);
    if (setting_given(s, "attn_factor", NULL) || !setting_given(s, NULL, "rope.scaling.yarn_attn_factor"))
        return usual * factor;
    if (fabs(factor - usual) < 1e-4) return usual;
    if (usual != 1 && fabs(factor * usual - 1) >= 1e-4) {
        char remedy[96];
        snprintf(remedy, sizeof remedy, "'{\"rope_type\":\"yarn\",\"factor\":%g,\"attention_factor\":%g}'", scale,
                 factor);
        unused_add(&s->faults->unused, UNUSED_YARN_READING, remedy);
    }
    return usual * factor;
}

static void scale_yarn(const struct scaling *scaling, double factor, double original, struct rope *rope) {
    const struct settings *s = &scaling->own;
    double all_dim = mscale_all_dim(s), mscale = setting_number(s, "mscale", NULL, s->metadata ? all_dim : 0);
    double amplitude = mscale != 0 && all_dim != 0 ? yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim)
                                                   : yarn_magnitude(factor, 1);
    if (scaling->unamplified) amplitude = 1;
    rope->amplitude = (float)yarn_amplitude(s, factor, amplitude);

    setting_accept(s, "extrapolation_factor", "rope.scaling.yarn_ext_factor", 1);
    double fast = setting_number(s, "beta_fast", "rope.scaling.yarn_beta_fast", 0);
    double slow = setting_number(s, "beta_slow", "rope.scaling.yarn_beta_slow", 0);
    struct rope_recipe *recipe = &rope->recipe;
    recipe->original_context = original;
    recipe->beta_fast = fast != 0 ? fast : scaling->beta_fast;
    recipe->beta_slow = slow != 0 ? slow : 1;
    recipe->truncates = setting_flag(s, "truncate", "rope.scaling.yarn_truncate",
                                     scaling->truncates && !setting_is_null(s, "truncate"));
    double low = pair_of_turns(scaling, rope->dims, original, recipe->beta_fast);
    double high = pair_of_turns(scaling, rope->dims, original, recipe->beta_slow);
    if (recipe->truncates) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, rope->dims - 1);
    if (low == high) high += 0.001;
    for (int i = 0; i < rope->dims / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)low) / (float)(high - low), 0), 1);
        float stretched = 1 / ((float)factor * period(scaling->base, i, rope->dims));
        rope->frequencies[i] = stretched * (1 - kept) + rope->frequencies[i] * kept;
    }
}

static void scale_llama3(const struct scaling *scaling, float factor, struct rope *rope) {
    double low = setting_positive(&scaling->own, "low_freq_factor", NULL, REQUIRED);
    double high = setting_positive(&scaling->own, "high_freq_factor", NULL, REQUIRED);
    double original = original_context(scaling);
    for (int i = 0; i < rope->dims / 2; i++) {
        float frequency = rope->frequencies[i], wavelength = 1 / frequency * (float)(2 * M_PI);
        float kept = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
        if (wavelength > (float)(original / low))
            rope->frequencies[i] = frequency / factor;
        else if (wavelength >= (float)(original / high))
            rope->frequencies[i] = (1 - kept) * frequency / factor + kept * frequency;
    }
}

/* GGUF holds Llama 3's scaling as a divisor for each pair. */
void rope_divide_by_tensor(const struct checkpoint *checkpoint, struct rope *rope, struct faults *faults) {
    const struct tensor *tensor = checkpoint_find(checkpoint, "rope_freqs.weight");
    if (!tensor) return;
    int64_t pairs = rope->dims / 2;
    float *divisors = calloc(pairs, sizeof *divisors);
    struct error error;
    if (!divisors)
        faults_add(faults, "out of memory");
    else if (tensor->type != TYPE_F32 || tensor->bytes != pairs * (int64_t)sizeof *divisors)
        faults_add(faults, "%s: the tensor rope_freqs.weight must be %d F32 values", checkpoint->path, rope->dims / 2);
    else if (!checkpoint_read(checkpoint, tensor->file, tensor->offset, divisors, tensor->bytes, &error))
        faults_add(faults, "%s", error.message);
    else
        for (int64_t i = 0; i < pairs; i++) rope->frequencies[i] /= divisors[i];
    free(divisors);
}

/* rope_scaling is the older name, and wins unless it is empty. */
static struct settings own_settings(const struct settings *s, bool checks) {
    struct settings own = *s;
    if (s->metadata) return own;
    own.defaults = NULL;
    own.config = NULL;
    static const char *const keys[] = {"rope_parameters", "rope_scaling"};
    for (int i = 0; i < 2; i++) {
        struct json_object *value = json_object_object_get(s->config, keys[i]);
        bool object = json_object_is_type(value, json_type_object);
        if (checks && value && !object) setting_refuse(s, keys[i], NULL, "it must be an object or null");
        if (object && json_object_object_length(value) > 0) own.config = value;
        setting_dismiss(s, keys[i], NULL);
    }
    if (setting_given(&own, "full_attention", NULL)) own.config = setting_json(&own, "full_attention");
    if (setting_given(&own, "compress", NULL)) own.config = setting_json(&own, "compress");
    return own;
}

/* Compressed attention has two RoPEs. Newer configurations give each its own object, as "main" and "compress". */
static struct json_object *main_rope(const struct settings *s) {
    struct settings parameters = *s;
    parameters.config = setting_json(s, "rope_parameters");
    return setting_json(&parameters, "main");
}

struct rope *add_rope(struct blueprint *b, int dims, bool interleaved) {
    struct description *d = b->description;
    int offset = (int)description_cos_sin_floats(d);
    struct rope *rope = &d->ropes[d->rope_count++];
    *rope = (struct rope){.dims = dims, .interleaved = interleaved, .amplitude = 1, .offset = offset, .period = 1};
    return rope;
}

bool rope_fill(const struct settings *s, struct rope *rope, double base) {
    rope->recipe.base = base;
    rope->frequencies = calloc(rope->dims / 2 + 1, sizeof *rope->frequencies);
    if (!rope->frequencies) faults_add(s->faults, "out of memory");
    for (int i = 0; rope->frequencies && i < rope->dims / 2; i++)
        rope->frequencies[i] = 1 / period(base, i, rope->dims);
    return rope->frequencies;
}

const struct rope *add_plain_rope(const struct settings *s, struct blueprint *b) {
    struct rope *rope = add_rope(b, b->mixer.rope->dims, b->mixer.rope->interleaved);
    struct settings own = *s;
    if (main_rope(s)) own.config = main_rope(s);
    if (main_rope(s)) setting_choice(&own, "rope_type", NULL, (const char *const[]){"default", NULL});
    setting_accept(&own, "partial_rotary_factor", NULL, (double)rope->dims / b->mixer.key_dim);
    rope_fill(s, rope, setting_positive(&own, "rope_theta", "rope.freq_base", 10000));
    return rope;
}

const struct rope *add_entry_rope(const struct settings *s, struct blueprint *b, int ratio) {
    const struct rope *first = b->description->ropes;
    struct rope *rope = add_rope(b, first->dims, first->interleaved);
    rope->period = ratio;
    rope->amplitude = first->amplitude;
    if (first->frequencies && rope_fill(s, rope, first->recipe.base))
        memcpy(rope->frequencies, first->frequencies, rope->dims / 2 * sizeof *rope->frequencies);
    return rope;
}

static const struct settings *partial_settings(const struct settings *s, const struct settings *own) {
    return setting_given(own, "partial_rotary_factor", NULL) ? own : s;
}

int rope_dims_of(const struct settings *s, const struct blueprint *b, int head_dim) {
    struct settings own = own_settings(s, false);
    const struct settings *partial = partial_settings(s, &own);
    if (!b->partial_rope) return head_dim;
    if (!setting_given(partial, "partial_rotary_factor", NULL) && setting_given(s, "rotary_dim", NULL))
        return setting_count(s, "rotary_dim", NULL, REQUIRED, 2);
    double dims = floor(head_dim * setting_positive(partial, "partial_rotary_factor", NULL, 1));
    if (dims >= 2 && dims <= head_dim) return (int)dims;
    setting_refuse(partial, "partial_rotary_factor", NULL, "it must leave 2 to %d of a head's values to rotate",
                   head_dim);
    return head_dim;
}

static enum rope_type read_type(const struct settings *s, const struct blueprint *b) {
    setting_dismiss(s, "type", "rope.scaling.type"); /* the older name, which files often keep beside the newer */
    if (s->overrides) return (enum rope_type)setting_choice(s, "rope_type", NULL, config_types);
    /* Ollama leaves gpt-oss's out, and writes an empty one for none. */
    if (s->metadata && !*setting_text(s, NULL, "rope.scaling.type", "").text)
        return b->yarn_in_gguf && setting_given(s, NULL, "rope.scaling.factor")
                   ? ROPE_YARN
                   : ROPE_LINEAR; /* by 1, unless it says */
    const char *key = setting_given(s, "rope_type", NULL) ? "rope_type" : "type";
    if (!s->metadata && !setting_given(s, key, NULL) && setting_given(s, "factor", NULL))
        setting_refuse(s, "rope_type", NULL, "a RoPE \"factor\" needs one, such as \"yarn\"");
    return (enum rope_type)setting_choice(s, key, "rope.scaling.type", s->metadata ? gguf_types : config_types);
}

static double read_factor(const struct scaling *scaling, enum rope_type type) {
    const struct settings *s = &scaling->own;
    if (type == ROPE_DEFAULT) return 1;
    if (s->metadata && !s->overrides) {
        double factor = setting_number(s, NULL, "rope.scaling.factor", setting_number(s, NULL, "rope.scale_linear", 0));
        return factor != 0 ? factor : 1;
    }
    bool implied = type == ROPE_YARN && setting_is_null(s, "factor");
    return setting_positive(s, "factor", "rope.scaling.factor",
                            implied ? scaling->context / original_context(scaling) : REQUIRED);
}

static double scale_rope(const struct settings *s, const struct settings *own, struct blueprint *b, struct rope *rope) {
    struct description *d = b->description;
    struct scaling scaling = {.model = s,
                              .own = *own,
                              .context = (double)d->context,
                              .beta_fast = b->usual_beta_fast != 0 ? b->usual_beta_fast : 32,
                              .truncates = !s->metadata || !b->untruncated_in_gguf};
    scaling.base =
        setting_positive(setting_given(own, "rope_theta", NULL) ? own : s, "rope_theta", "rope.freq_base", 10000);
    scaling.unamplified = b->mixer.kind == MIXER_COMPRESSED && !main_rope(s);
    if (scaling.unamplified)
        scaling.base = setting_positive(s, "compress_rope_theta", "attention.compress_rope_freq_base", REQUIRED);
    const struct settings *partial = partial_settings(s, own);
    if (!b->partial_rope && setting_number(partial, "partial_rotary_factor", NULL, 1) != 1)
        setting_refuse(partial, "partial_rotary_factor", NULL, "this family rotates whole heads");

    if (!rope_fill(s, rope, scaling.base)) return 1;

    enum rope_type type = read_type(own, b);
    double factor = read_factor(&scaling, type);
    rope->recipe = (struct rope_recipe){.type = type, .base = scaling.base, .factor = factor, .context = d->context};
    if (type == ROPE_LINEAR)
        for (int i = 0; i < rope->dims / 2; i++) rope->frequencies[i] /= (float)factor;
    if (type == ROPE_LINEAR && own->overrides) d->context = (int64_t)fmin(fmax(factor, 1) * scaling.context, INT32_MAX);
    if (type == ROPE_LLAMA3) scale_llama3(&scaling, (float)factor, rope);
    if (type == ROPE_YARN) {
        double original = original_context(&scaling);
        scale_yarn(&scaling, factor, original, rope);
        d->context = (int64_t)fmin(fmax(scaling.context, factor * original), INT32_MAX);
    }
    rope->amplitude *= (float)setting_positive(own, NULL, "rope.scaling.attn_factor", 1);
    if (s->metadata && !own->overrides) rope_divide_by_tensor(b->checkpoint, rope, s->faults);
    for (int i = 0; i < rope->dims / 2 && s->faults->count == 0; i++)
        if (!isfinite(rope->frequencies[i]))
            faults_add(s->faults, "%s: the RoPE settings give a frequency that is not finite", s->origin);
    rope->recipe.mscale_all_dim = mscale_all_dim(own);
    return pow(yarn_magnitude(factor, rope->recipe.mscale_all_dim), 2);
}

double configure_rope(const struct settings *s, struct blueprint *b, struct rope *rope) {
    struct settings own = own_settings(s, true);
    struct json_object *usual = !s->metadata && !own.config && b->usual_rope ? json_tokener_parse(b->usual_rope) : NULL;
    if (usual) own.config = usual;
    own.overrides = b->rope_scaling;
    double factor = scale_rope(s, &own, b, rope);
    json_object_put(usual);
    return factor;
}
