/* An output file as torch.save writes a Megatron checkpoint: a dict of dicts of tensors. */
#pragma once

#include "daemon/convert/megatron/zip.h"

struct torch_file {
    struct zip zip;
    struct bytes pickle, echoes;
    int64_t storages;
    char dict[32]; /* the name of the open one; empty before the first */
};

struct torch_shape {
    int dimensions;
    int64_t sizes[2];
};

void torch_begin(struct torch_file *file, struct output *output);
void torch_begin_dict(struct torch_file *file, const char *name);

/* The values keep their type. What was quantised becomes BF16, and a mix of types F32. */
void torch_add(struct torch_file *file, const char *key, struct view_stack stack, struct torch_shape shape);
/* A matrix, as the six tensors that bitsandbytes makes of it. */
void torch_add_nf4(struct torch_file *file, const char *key, struct view_stack stack, struct torch_shape shape);

void torch_finish(struct torch_file *file);
