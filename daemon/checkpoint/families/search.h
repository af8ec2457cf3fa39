/* Finding one weight among a checkpoint's tensors, and checking its shape and type. */
#pragma once

#include "daemon/checkpoint/families/family.h"

enum { NO_LAYER = -1 };

enum tensor_use { TENSOR_UNUSED, TENSOR_USED, TENSOR_REFUSED };

struct search {
    const struct blueprint *blueprint;
    const struct tensor_form *forms[2]; /* the family's, which may be NULL, then the format's */
    const char *model_prefix;           /* of the names of the embedding and the output norm */
    const char *layer_prefix;           /* after that, and before a layer's number */
    const char *layer_suffix;           /* optional: after that number and its dot */
    const char *head_prefix;
    const char *mtp_prefix;         /* optional: in place of both, for MTP layers */
    const char *first_layer_prefix; /* likewise, for layer 0, and in place of its number too */
    enum tensor_use *uses;          /* [tensor_count] */
    int64_t expected_cols;          /* in a row of the tensor that is being taken; 0 if unknown */
    int64_t missing;                /* tensors, so far */
    struct excerpt last_missing;
    struct faults *faults;
};

/* Given a weight's role, layer and shape, fills in its name, sources and type. False if it is absent or faulty, and
 * then there is nothing to free. That is recorded as a fault, unless it is absent and not `required`. */
bool search_weight(struct search *search, struct weight *weight, bool required);

/* Whether the checkpoint has a tensor for this role and layer. */
bool search_has(const struct search *search, const struct weight *weight);

/* shapes.c. Searches for every weight of the model, and adds those that it finds to the description. */
void shapes_add_all(struct search *search);

/* Likewise for one layer's. */
void add_layer(struct search *search, int layer);
/* And for the final norm, with the weights by which it reads several residual streams. */
void add_output_norm(struct search *search);
/* Searches for a weight of this role, layer and shape. Returns it as it was added, or NULL. */
struct weight *add_weight(struct search *search, struct weight weight, bool required);

/* These search for one, and add it. A stack is `count` matrices, and a table is rows of plain floats. */
void add_matrix(struct search *search, int layer, enum role role, int64_t rows, int64_t cols);
void add_stack(struct search *search, int layer, enum role role, int64_t count, int64_t rows, int64_t cols);
void add_vector(struct search *search, int layer, enum role role, int64_t length, bool required);
void add_table(struct search *search, int layer, enum role role, int64_t rows, int64_t cols);
bool has_weight(const struct search *search, int layer, enum role role);

/* ngram_weights.c. If the layer has an n-gram table: adds that, the layer's weights for it, and its state. */
void add_ngram_weights(struct search *search, int layer);
