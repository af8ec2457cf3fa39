/* What a family says about itself, and the parts that families are put together from. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "daemon/model/families/settings.h"

/* The description, and what else it takes to know which tensors to look for. */
struct blueprint {
    struct description *description;
    const struct checkpoint *checkpoint;
    bool head_norms;     /* W_Q_NORM and W_K_NORM */
    bool attention_bias; /* they must be there; in GGUF, they count if they are */
    bool router_bias;
    bool tied;        /* the head may be left out */
    int draft_layers; /* multi-token prediction layers after the last, which are not loaded */
    bool *sparse;     /* [layers]: whether it has routed experts */
    int64_t dense_width, expert_width, shared_width;
};

/* Which rows of a tensor a role has. */
enum tensor_part {
    PART_WHOLE,
    PART_SHARED,     /* all, in a layer with routed experts */
    PART_FIRST_HALF, /* of each expert's */
    PART_SECOND_HALF,
    PART_HEAD_KEYS,  /* each head's first, in [heads][key_dim - rope.dims + value_dim, kv_rank] */
    PART_HEAD_VALUES /* each head's last */
};

/* One way for a file to hold a role. The forms of a list are tried in order, up to one with a NULL name. */
struct tensor_form {
    enum role role;
    /* After the prefix of the layer or model. With a "*", each expert has a tensor, with its number in that place. */
    const char *name;
    enum tensor_part part;
    bool transposed;
};

extern const struct tensor_form hugging_face_forms[], gguf_forms[];

struct family {
    const char *model_type;   /* in config.json */
    const char *architecture; /* in GGUF */
    /* Optional: whether a GGUF file of that architecture is of this family. The first family to say so is taken. */
    bool (*claims)(const struct settings *s);
    const struct setting_default *defaults;
    const struct tensor_form *forms; /* optional: tried before hugging_face_forms */
    /* Runs after the settings that every family has are read: layers, hidden, vocabulary, context and heads. */
    void (*configure)(const struct settings *s, struct blueprint *b);
};

extern const struct family family_deepseek_v2, family_deepseek_v3, family_granite_moe, family_llama, family_qwen3,
    family_qwen3_moe;

/* Each kind of attention sets the sizes of heads, the scale of scores and the rope. */
void configure_grouped_attention(const struct settings *s, struct blueprint *b, bool interleaved);
void configure_latent_attention(const struct settings *s, struct blueprint *b, bool interleaved);

/* Makes every layer sparse, with softmax routing in one group. The keys are config.json's. */
void configure_experts(const struct settings *s, struct blueprint *b, const char *count_key, const char *width_key);

/* DeepSeek's feed-forward layers: dense ones first, then scaled routed experts beside shared ones. */
void configure_shared_experts(const struct settings *s, struct blueprint *b);

/* Limits the choice to the best groups. The fallbacks are for a file that does not say. */
void configure_expert_groups(const struct settings *s, struct blueprint *b, int groups, int top_groups);

/* Fills rope.frequencies and rope.amplitude for rope.dims, and extends the context as YaRN allows. Returns what latent
 * attention multiplies its scores by. */
double configure_rope(const struct settings *s, struct blueprint *b);

/* Finds and checks the tensors, and fills the description's weights. */
void describe_weights(const struct family *family, const struct blueprint *b, struct faults *faults);
