/* What a family says about itself, and the parts that families are put together from. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "daemon/checkpoint/families/settings.h"

/* Values of expert_gating_func. */
enum { GGUF_GATING_SOFTMAX = 1, GGUF_GATING_SIGMOID = 2, GGUF_GATING_ROOT_OF_SOFTPLUS = 4 };

/* Limits of linear attention: the convolution's kernel, and the number of heads and of a head's values. */
enum { MAX_DELTA_TAPS = 64, MAX_DELTA_VALUES = 4096 };

/* The description, and what else it takes to know which tensors to look for. */
struct blueprint {
    struct description *description;
    const struct checkpoint *checkpoint;
    const struct description *target; /* the model that this one is to draft for, or NULL */
    struct mixer_config mixer;        /* each layer's starts as this */
    struct gating gating;             /* likewise */
    int window;                       /* of the `windowed` layers */
    bool has_target_settings;         /* its file has those of `target` too, so no unread one is named */
    bool post_attention_norm, post_ffn_norm, layer_scale;
    bool parallel_mlp; /* a dense MLP runs beside the experts, and each has norms of its own */
    bool router_norm, expert_scales;
    struct json_object *rope_scaling; /* the user's, or NULL */
    const char *usual_rope;           /* optional: the rope_scaling of a config.json that has none */
    bool partial_rope;                /* the family may rotate only the start of each head */
    bool yarn_in_gguf;                /* RoPE's type is YaRN where GGUF does not say */
    double usual_beta_fast;           /* optional: YaRN's, where the file does not say */
    bool untruncated_in_gguf;         /* YaRN's "truncate" is false where GGUF does not say */
    enum {
        NORMS_NONE,
        NORMS_FOR_EACH_HEAD,
        NORMS_IF_PRESENT,
        NORMS_OVER_ALL_HEADS
    } head_norms;        /* of queries and keys */
    bool attention_bias; /* they must be there; in GGUF, they count if they are */
    bool sinks, router_bias, shared_gate;
    bool expert_biases;    /* the router's logits have one too */
    bool tied;             /* the head may be left out */
    int mtp_layers;        /* multi-token prediction layers after the last, as the settings announce them */
    bool mtp_with_streams; /* it has residual streams, and kmoe implements its MTP layers */
    bool *sparse;          /* [layers + mtp_layers]: whether it has routed experts */
    bool *windowed;        /* likewise */
    struct layer_kinds {
        int *recurrent, *indexed, *ratio, *tabled;
    } kinds;            /* likewise. An indexed layer has an indexer of its own, and a tabled one a W_ROUTER_TABLE */
    bool centred_norms; /* outside GGUF, the file has each norm's weights less 1 */
    bool mean_head;     /* with mHC, the head reads the mean of the streams */
    bool packs_fp4;     /* a tensor of I8 is MXFP4, with two weights in each */
    int64_t dense_width, expert_width, shared_width;
    int fp8_block[2]; /* the rows and columns that a scale covers; 0 where the shape of the scales tells */
    struct quantisation {
        bool mixed;          /* fp8_block is only that of some tensors */
        bool qweights;       /* AWQ or GPTQ */
        bool zeros_less_one; /* GPTQ's first format */
        bool act_order;
        int group;              /* of AWQ and GPTQ; 0 if it is not given */
        bool int4, int8;        /* the widths that compressed-tensors has packed */
        bool symmetric, zeroed; /* whether some of those have no zero point, and whether some have one */
    } quantisation;
};

/* Which rows of a tensor a role has. */
enum tensor_part {
    PART_WHOLE,
    PART_SHARED,     /* all, in a layer with routed experts */
    PART_RECURRENT,  /* all, in a layer with Gated DeltaNet other than KDA */
    PART_LOW_RANK,   /* all, of decays or gates that come from a latent */
    PART_FIRST_HALF, /* of each expert's */
    PART_SECOND_HALF,
    PART_BEFORE_GATES, /* of Gated DeltaNet's first two matrices, one above the other */
    PART_GATES,
    PART_BEFORE_INJECT, /* of the gated residual streams' `down` and `inject`, likewise */
    PART_INJECT,
    PART_QUERIES, /* of a fused QKV projection, or of its bias */
    PART_KEYS,
    PART_VALUES,
    PART_INDEX_QUERIES, /* of the indexer's fused projection */
    PART_INDEX_KEY,
    PART_EVEN, /* of each expert's; for a vector, its even values */
    PART_ODD,
    PART_HEAD_KEYS,  /* each head's first, in [heads][key_dim - rope.dims + value_dim, kv_rank] */
    PART_HEAD_VALUES /* each head's last */
};

/* One way for a file to hold a role. The forms of a list are tried in order, up to one with a NULL name. */
struct tensor_form {
    enum role role;
    /* After the prefix of the layer or model, unless it begins with "/". With a "*", each expert has a tensor, with its
     * number in that place. */
    const char *name;
    enum tensor_part part;
    bool transposed;
};

extern const struct tensor_form hugging_face_forms[], gguf_forms[];
/* Mixtral's names for its experts, which others have taken up. */
// clang-format off
#define BLOCK_SPARSE_FORMS \
    {W_ROUTER, "block_sparse_moe.gate.weight", PART_WHOLE, false}, \
    {W_ROUTER_BIAS, "block_sparse_moe.e_score_correction_bias", PART_WHOLE, false}, \
    {W_ROUTER_BIAS, "mlp.e_score_correction_bias", PART_WHOLE, false}, \
    {W_EXPERT_GATE, "block_sparse_moe.experts.*.w1.weight", PART_WHOLE, false}, \
    {W_EXPERT_UP, "block_sparse_moe.experts.*.w3.weight", PART_WHOLE, false}, \
    {W_EXPERT_DOWN, "block_sparse_moe.experts.*.w2.weight", PART_WHOLE, false}
// clang-format on
extern const struct tensor_form block_sparse_forms[];
/* Those of the Qwen families that have a shared expert. */
extern const struct tensor_form qwen_forms[];

struct search;

struct family {
    const char *model_type;          /* in config.json */
    const char *architecture;        /* in GGUF */
    const char *ollama_architecture; /* optional: where Ollama's files, or a fork's, have another */
    /* Optional: whether a GGUF file of that architecture is of this family. The first family that may be is taken. */
    bool (*claims)(const struct settings *s, const struct checkpoint *checkpoint);
    const char *activation; /* optional: its hidden_act, if that is not SiLU */
    const struct setting_default *defaults;
    const struct tensor_form *forms; /* optional: tried before hugging_face_forms */
    const char *mtp_prefix;          /* optional: of its MTP layers, which are then numbered from 0 */
    const char *chat_template;       /* optional: for files that have none */
    /* Runs after the settings that every family has are read: layers, hidden, vocabulary, context and heads. */
    void (*configure)(const struct settings *s, struct blueprint *b);
    /* Optional: runs for each layer after that, to set what differs by layer in description.layer[layer]. */
    void (*configure_layer)(const struct settings *s, struct blueprint *b, int layer);

    /* A family of drafters has these two; see drafter_parts.h. The second adds all of its weights. */
    bool (*recognises)(const struct checkpoint *checkpoint);
    void (*add_weights)(struct search *search);
    bool shares_folder; /* a folder with such a drafter has its model too */
};

extern const struct family family_eagle3, family_dflash, family_dspark_deepseek, family_dspark_gemma4;

extern const struct family family_deepseek_v2, family_deepseek_v3, family_deepseek_v32, family_deepseek_v4,
    family_deepseek_v41, family_glm_moe_dsa, family_qwen3_next, family_qwen3_5, family_qwen3_5_moe, family_glm4_moe,
    family_glm4_moe_lite, family_gpt_oss, family_granite_moe, family_kimi_k2, family_llama, family_minimax_m2,
    family_minimax_m3, family_mixtral, family_qwen2, family_qwen2_moe, family_qwen3, family_qwen3_moe, family_qwen4,
    family_qwen4_exp, family_qwen4_moe, family_gemma4, family_glm5_next;

/* Each kind of attention sets the sizes of heads, the scale of scores and RoPE. */
void configure_grouped_attention(const struct settings *s, struct blueprint *b, bool interleaved);
void configure_latent_attention(const struct settings *s, struct blueprint *b, bool interleaved);

/* Gives the mixer a RoPE over `dims` values of each head. `key` is the setting to blame if they do not fit. */
void configure_head_rope(const struct settings *s, struct blueprint *b, const char *key, int dims, bool interleaved);

/* Qwen3-Next's: gated GQA in some layers, and Gated DeltaNet in the others. `tiled` is the default of GGUF's
 * ssm.v_head_reordered, the order of the value heads. */
void configure_hybrid_attention(const struct settings *s, struct blueprint *b, bool tiled);

/* The index's sizes. It has no layers yet. */
void configure_indexer(const struct settings *s, struct blueprint *b, bool interleaved);

/* Says which of the layers that attend have an indexer of their own, by GLM's indexer_types and its other spellings.
 * `published` is for a GGUF file of GLM-5.2 that has no such list. */
void configure_shared_indexers(const struct settings *s, struct blueprint *b, bool published);

/* Block-sparse attention in each layer that is not recurrent, MTP layers included. These come after the attention's
 * settings and kinds.recurrent. The first is Qwen's QSA, for GQA, and does nothing if the settings have no indexer. The
 * second is GLM's pooled indexer, for MLA, and includes configure_shared_indexers. */
void configure_mean_pooled_indexer(const struct settings *s, struct blueprint *b);
void configure_gated_pooled_indexer(const struct settings *s, struct blueprint *b);

/* Reads the indexer's heads and their size. The keys are config.json's. */
void configure_indexer_heads(const struct settings *s, struct blueprint *b, const char *heads_key, const char *dim_key);

/* Hashed n-gram embeddings, in the layers that the settings list, if any: Qwen's PLE, and DeepSeek's Engram. */
void configure_ple(const struct settings *s, struct blueprint *b);
void configure_engram(const struct settings *s, struct blueprint *b);

/* Every `step`th layer from `first` up to `end`. */
struct window_layers {
    int first, end, step;
};

/* Gives those layers the settings' window, if there is one. A list of layer_types wins. */
void configure_windows(const struct settings *s, struct blueprint *b, struct window_layers usual);

/* Qwen's: the same, if use_sliding_window is set. */
void configure_optional_windows(const struct settings *s, struct blueprint *b, struct window_layers usual);
/* Dense Qwen's: in the layers from max_window_layers on. */
void configure_late_windows(const struct settings *s, struct blueprint *b);

/* Whether the top k weights are normalised, under any of the key's names. */
bool read_normalize(const struct settings *s, bool fallback);

/* Makes every layer sparse, with softmax routing in one group. The keys are config.json's. */
void configure_experts(const struct settings *s, struct blueprint *b, const char *count_key, const char *width_key);

/* DeepSeek's feed-forward layers: dense ones first, then scaled routed experts beside shared ones. */
void configure_shared_experts(const struct settings *s, struct blueprint *b);

/* Qwen's one shared expert, which has a gate. */
void configure_gated_shared_expert(const struct settings *s, struct blueprint *b);

/* Qwen's dense layers among the sparse ones. */
void configure_dense_layers(const struct settings *s, struct blueprint *b);

/* gpt-oss's clamped SwiGLU, which adds 1 to its up projection. GGUF has no keys for its factor and limit. */
void configure_shifted_swiglu(const struct settings *s, struct blueprint *b);

/* Sigmoid scores, with a bias for the choice. */
void configure_biased_routing(const struct settings *s, struct blueprint *b, bool normalize);

/* Clamps SwiGLU's gate and up in every MLP and expert. `fallback` is for a file that does not say. */
void configure_swiglu_limit(const struct settings *s, struct blueprint *b, double fallback);

/* DeepSeek-V4's hyper-connections. */
void configure_mhc(const struct settings *s, struct blueprint *b);

/* Limits the choice to the best groups. The fallbacks are for a file that does not say. */
void configure_expert_groups(const struct settings *s, struct blueprint *b, int groups, int top_groups);

/* Adds a RoPE without frequencies to the description's table, which has room for MAX_ROPES. */
struct rope *add_rope(struct blueprint *b, int dims, bool interleaved);

/* Gives it the usual frequencies for a base. False, with a fault, if there is no memory. */
bool rope_fill(const struct settings *s, struct rope *rope, double base);

/* Divides its frequencies by GGUF's rope_freqs.weight, if there is one. */
void rope_divide_by_tensor(const struct checkpoint *checkpoint, struct rope *rope, struct faults *faults);

/* Gives it the frequencies and amplitude that the settings' scaling asks for, and extends the context as YaRN allows.
 * Returns what MLA multiplies its scores by. */
double configure_rope(const struct settings *s, struct blueprint *b, struct rope *rope);

/* For compressed attention: adds RoPE of the layers without entries. */
const struct rope *add_plain_rope(const struct settings *s, struct blueprint *b);

/* Likewise: adds the first RoPE again, for entries of `ratio` tokens. */
const struct rope *add_entry_rope(const struct settings *s, struct blueprint *b, int ratio);

/* The values of a head that config.json says to rotate. */
int rope_dims_of(const struct settings *s, const struct blueprint *b, int head_dim);

/* `config` is the object that may have a quantization_config. */
void configure_quantisation(const struct settings *model, struct json_object *config, struct blueprint *b);

/* After the family's configure: adds the keys that nothing has read to the unused ones. */
void name_unread_settings(const struct settings *s, const struct blueprint *b);

/* After the family's configure: gives each layer its mixer. */
void describe_layers(const struct settings *s, const struct family *family, struct blueprint *b);

/* Finds and checks the tensors, and fills the description's weights. */
void describe_weights(const struct family *family, const struct blueprint *b, struct faults *faults);
